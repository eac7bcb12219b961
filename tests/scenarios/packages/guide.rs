//! Follows `docs/getting-started.md`.
//!
//! A block runs on the machine that the text before it names last. One that is not `sh` is a file,
//! with its path in the first line. Of a command, only the pin and a request's ID are replaced.

use std::collections::VecDeque;
use std::fs;

use certmine_tests::workspace;

use super::container::Container;

pub(super) struct Guide<'a> {
    sections: VecDeque<String>,
    master: &'a Container,
    host: &'a Container,
    /// Everything that the reader has seen so far.
    screen: String,
}

impl<'a> Guide<'a> {
    pub(super) fn open(master: &'a Container, host: &'a Container) -> Self {
        let page = fs::read_to_string(workspace().join("docs/getting-started.md")).unwrap();
        let sections = page.split("\n## ").filter(|text| text.contains("```")).map(String::from);
        Self { sections: sections.collect(), master, host, screen: String::new() }
    }

    /// Does what the next section says, and returns what its commands printed.
    pub(super) fn follow(&mut self, heading: &str) -> String {
        let section = self.sections.pop_front().expect("another section");
        assert_eq!(section.lines().next(), Some(heading));
        let (start, mut machine) = (self.screen.len(), None);
        for [prose, block] in section.split("```").collect::<Vec<_>>().as_chunks().0 {
            let prose = prose.to_lowercase();
            let mentions = [("on the master", self.master), ("on the host", self.host)];
            let named = mentions.iter().filter_map(|(words, it)| Some((prose.rfind(words)?, *it)));
            machine = named.max_by_key(|(at, _)| *at).map(|(_, it)| it).or(machine);
            let machine = machine.expect("the text says where");
            match block.split_once('\n').unwrap() {
                ("sh", commands) => commands.lines().for_each(|line| self.run(machine, line)),
                (_, file) => {
                    let path = file.lines().next().unwrap().strip_prefix("# ").expect("a path");
                    machine.dir.write("edited", file);
                    machine.sh(&format!("cp edited {path}")).succeeds();
                }
            }
        }
        self.screen[start..].into()
    }

    fn run(&mut self, machine: &Container, line: &str) {
        let last = |fits: fn(&str) -> bool| {
            self.screen.split_whitespace().rfind(|word| fits(word)).unwrap_or_default()
        };
        let pin = last(|word| word.starts_with("sha256:"));
        let request = last(|word| word.len() == 12 && hex::decode(word).is_ok());
        let outcome = machine.sh(&line.replace("sha256:…", pin).replace("3f9a1c2b77d0", request));
        outcome
            .exits(line.split_once("# exits with ").map_or(0, |(_, code)| code.parse().unwrap()));
        self.screen += &outcome.stdout;
    }

    pub(super) fn is_finished(&self) -> bool {
        self.sections.is_empty()
    }
}
