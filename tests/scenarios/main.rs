//! Operators' stories, played on the real binaries and checked with independent programs.
