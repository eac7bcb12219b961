//! Every TOML example in the README and the manual loads.

use std::fs;

use certmine_tests::{Host, Machine, Master, workspace};

/// The keys and tables of `agent.toml` that `master.toml` lacks. Both have `[publish.NAME]`.
const OF_THE_AGENT: [&str; 6] =
    ["master =", "from =", "[cert.", "[bundle.", "[trust.", "[keypair."];

/// The text of each `toml` block, also of one that is indented in a list.
fn examples(page: &str) -> impl Iterator<Item = &str> {
    page.split("```toml\n").skip(1).filter_map(|rest| rest.split("```").next())
}

/// Checks an example, with the one key that it must have if it is only a part of a file.
fn check(machine: &Machine, example: &str, (key, value): (&str, &str)) -> Result<(), String> {
    let mut top = example.lines().map(str::trim).take_while(|line| !line.starts_with('['));
    let is_whole = top.any(|line| line.starts_with(&format!("{key} =")));
    let start = if is_whole { String::new() } else { format!("{key} = {value}\n") };
    machine.write("example.toml", start + example);
    let outcome = machine.run("check --config example.toml");
    outcome.succeeded().then_some(()).ok_or_else(|| format!("{example}\n{outcome}"))
}

#[test]
fn every_example_passes_its_programs_check() {
    let (master, host) = (Master::blank(), Host::new("web1.example.com"));
    let docs = fs::read_dir(workspace().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = docs.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    let (mut failures, mut counts) = (Vec::new(), [0, 0]);
    for page in pages.chain([workspace().join("README.md")]) {
        for example in examples(&fs::read_to_string(&page).unwrap()) {
            let is_agents = example
                .lines()
                .any(|line| OF_THE_AGENT.iter().any(|start| line.trim().starts_with(start)));
            counts[usize::from(is_agents)] += 1;
            let result = match is_agents {
                true => check(&host, example, ("master", "['pki.example.com']")),
                false => check(&master, example, ("names", "['pki.example.com']")),
            };
            failures.extend(result.err().map(|error| format!("{}:\n{error}", page.display())));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!(!counts.contains(&0), "no examples were found");
}
