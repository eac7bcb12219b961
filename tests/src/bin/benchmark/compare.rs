//! The figures that stand beside a peer's: their ratios, and a chart of them.

use crate::figures::{Figures, rounded};

struct Comparison {
    key: &'static str,
    title: &'static str,
    /// Of a figure, with `*` for the program.
    pattern: &'static str,
}

const COMPARISONS: [Comparison; 5] = [
    Comparison { key: "sign", title: "Certificates a second, many at a time", pattern: "*" },
    Comparison { key: "sign_alone", title: "The same, one at a time", pattern: "*_alone" },
    Comparison {
        key: "apply_new",
        title: "Milliseconds for a new key, certificate and combined file",
        pattern: "host_*_apply_new_ms",
    },
    Comparison {
        key: "apply_unchanged",
        title: "Milliseconds to find that nothing has changed",
        pattern: "host_*_apply_unchanged_ms",
    },
    Comparison {
        key: "mine_to_disks",
        title: "Milliseconds until a new CA is on the hosts' disks",
        pattern: "host_*_mine_to_disks_ms",
    },
];

impl Comparison {
    /// Ours, then those of the peers that ran. There are none if its suite did not.
    fn values(&self, figures: &Figures) -> Vec<(&'static str, f64)> {
        let value = |name: &'static str| {
            Some((name, figures.get(&self.pattern.replace('*', &name.to_lowercase()))?))
        };
        ["certmine", "cfssl", "Vault", "Salt"].into_iter().filter_map(value).collect()
    }
}

pub fn add_ratios(figures: &mut Figures) {
    figures.begin("");
    for comparison in COMPARISONS {
        let [(_, ours), peers @ ..] = &comparison.values(figures)[..] else { continue };
        for (peer, theirs) in peers {
            let is_time = comparison.pattern.ends_with("_ms");
            let key = format!("{}_over_{}", comparison.key, peer.to_lowercase());
            figures.add(&key, if is_time { theirs / ours } else { ours / theirs }, "times as fast");
        }
    }
}

/// SVG. Each group of bars has its own linear scale from zero.
pub fn chart(figures: &Figures) -> String {
    let (mut lines, mut y) = (Vec::new(), 0);
    for comparison in COMPARISONS {
        let values = comparison.values(figures);
        let Some(most) = values.iter().map(|(_, value)| *value).reduce(f64::max) else { continue };
        y += 34;
        lines.push(format!(
            r#"<text x="16" y="{y}" font-weight="bold">{}</text>"#,
            comparison.title
        ));
        for (name, value) in values {
            y += 22;
            let (width, top) = ((value / most * 480.0).ceil(), y - 13);
            let colour = if name == "certmine" { "#0b6e99" } else { "#b4bcc4" };
            lines.extend([
                format!(r#"<text x="16" y="{y}">{name}</text>"#),
                format!(r#"<rect x="90" y="{top}" width="{width}" height="16" fill="{colour}"/>"#),
                format!(r#"<text x="{}" y="{y}">{}</text>"#, 96.0 + width, rounded(value)),
            ]);
        }
    }
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{}" font-family="sans-serif" font-size="14">
<rect width="100%" height="100%" fill="white"/>
{}
</svg>
"#,
        y + 22,
        lines.join("\n")
    )
}
