//! The recipes in `docs/install.md`.

use std::fs;

use certmine_tests::workspace;

use super::container::Container;
use super::deliver;

/// A machine with a running master, and in `recipe.yml` the block under a heading.
fn with_recipe(heading: &str) -> Container {
    let page = fs::read_to_string(workspace().join("docs/install.md")).unwrap();
    let (_, section) = page.split_once(&format!("### {heading}\n")).unwrap();
    let block = section.split("```").nth(1).unwrap().strip_prefix("yaml\n").unwrap();
    let machine = Container::boot("web1.example.com");
    deliver(&machine.dir, 1);
    machine.dir.write("recipe.yml", block);
    let start = "dpkg -i certmine-master_*.deb
        certmine init --name pki.example.com; systemctl start certmine";
    machine.sh(start).succeeds();
    machine
}

fn assert_has_joined(machine: &Container) {
    assert!(machine.has("/etc/ssl/private/web.pem"));
    assert_eq!(machine.show("certmine-agent", "SubState"), "running");
    assert_eq!(machine.show("certmine-agent", "UnitFileState"), "enabled");
}

#[test]
fn ansible_sets_up_a_host_and_then_changes_nothing() {
    let machine = with_recipe("Ansible");
    machine.dir.write("hosts", "pki.example.com\n[web]\nweb1.example.com\n");
    let play = "LC_ALL=C.UTF-8 ANSIBLE_PIPELINING=1 ansible-playbook -i hosts -c local recipe.yml \
        -e certmine_deb=$(ls /mnt/certmine-agent_*.deb)";
    machine.sh(play).succeeds().never_says("changed=0");
    assert_has_joined(&machine);
    machine.sh(play).succeeds().says("changed=0");
}

/// cloud-init's `write_files`, then its `runcmd`, whose strings are lines of a shell script.
const CLOUD_INIT: &str = r#"
import os, pathlib, subprocess, yaml
recipe = yaml.safe_load(open("recipe.yml"))
for file in recipe["write_files"]:
    pathlib.Path(file["path"]).write_text(file["content"])
    os.chmod(file["path"], int(file.get("permissions", "0644"), 8))
subprocess.run(["sh", "-ec", "\n".join(recipe["runcmd"])], check=True)
"#;

#[test]
fn the_steps_of_the_cloud_config_set_up_a_host() {
    let machine = with_recipe("cloud-init");
    let token = machine.sh("certmine token create --id web1.example.com").text();
    machine.dir.write("recipe.yml", machine.dir.read("recipe.yml").replace("TOKEN", &token));
    machine.dir.write("stand-in.py", CLOUD_INIT);
    machine.sh("dpkg -i certmine-agent_*.deb; python3 stand-in.py").succeeds();
    assert_has_joined(&machine);
}
