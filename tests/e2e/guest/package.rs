//! From the .deb to a watched node, under systemd.

use iostall_tests::*;

use super::shell;

/// A package database of its own keeps this machine's Slurm out of a test, and spares apt from reading every package.
const BARE_NODE: &str = r#"
    mkdir -p /scratch/node/info /scratch/node/updates; cd /scratch/node; touch status
    echo "Dir::Etc \"$PWD\"; Dir::State::Lists \"$PWD\"; Dir::State::Status \"$PWD/status\";" > apt.conf
    export DPKG_ADMINDIR=$PWD APT_CONFIG=$PWD/apt.conf PATH=/usr/sbin:/usr/bin:/sbin:/bin"#;

fn on_bare_node(script: &str) -> String {
    shell(&format!("{BARE_NODE}; ({script}) 2>&1"))
}

/// Installs a package that has Slurm's name and folder, and returns what dpkg printed.
fn install_packaged_slurm(version: &str) -> String {
    let fields = "Package: slurm-wlm-basic-plugins\nArchitecture: all\nMaintainer: nobody\nDescription: nothing";
    on_bare_node(&format!(
        "mkdir -p slurm/DEBIAN slurm/usr/lib/x86_64-linux-gnu/slurm-wlm
         echo '{fields}\nVersion: {version}' > slurm/DEBIAN/control
         dpkg-deb -Znone --build slurm slurm.deb; dpkg -i slurm.deb"
    ))
}

fn install_slurm_from_source(version: &str) {
    shell(&format!("cd /usr/local/sbin; echo '#!/bin/sh\necho slurm {version}' > slurmd; chmod +x slurmd"));
}

const MISMATCH: &str = "this plugin is for Slurm 22.05, but this node has Slurm 24.11.5";

guest_tests! {
    fn the_plugin_is_refused_beside_another_slurm() {
        let apt = "apt-get install --yes /opt/bin/iostall-spank_*.deb";
        install_packaged_slurm("24.11.5-4");
        assert_has(&on_bare_node(&format!("! {apt}")), MISMATCH);
        assert_has(&on_bare_node("dpkg --status slurm-wlm-basic-plugins"), "install ok installed");
        on_bare_node("dpkg --purge slurm-wlm-basic-plugins");

        install_slurm_from_source("24.11.5");
        assert_has(&on_bare_node("! dpkg -i /opt/bin/iostall-spank_*.deb"), MISMATCH);
        assert_has(&on_bare_node("! rpm --install --nodeps /opt/bin/iostall-spank-*.rpm"), MISMATCH);
        install_slurm_from_source("22.05.11");
        on_bare_node(&format!("{apt}; test -e /usr/lib/x86_64-linux-gnu/slurm-wlm/iostall.so; rm /usr/local/sbin/slurmd"));

        assert_has(&install_packaged_slurm("24.11.5-4"), MISMATCH);
        on_bare_node("dpkg --purge iostall-spank slurm-wlm-basic-plugins");
    }

    fn the_package_installs_serves_upgrades_and_goes() {
        let installed = |script: &str| shell(&format!("PATH=/usr/sbin:/usr/bin:/sbin:/bin; {script}"));
        let install = "rm -f /usr/sbin/policy-rc.d; dpkg --force-unsafe-io --no-triggers -i /opt/bin/iostall_*.deb /opt/bin/iostall-spank_*.deb";
        installed(&format!("{install}; systemctl enable --now iostall"));
        assert_has(&installed("iostall doctor"), "a scratch job was seen, stalled and was killed");
        installed("test -e /usr/lib/x86_64-linux-gnu/slurm-wlm/io-watchdog.so");
        let reassured = || installed("systemctl show iostall -p WatchdogTimestampMonotonic --value");
        let first = reassured();
        let user = "setpriv --reuid 61001 --regid 61001 --clear-groups";
        let hung = installed(&format!("{user} iostall run -t 3s -- sleep 1000 2>&1 || echo exit $?"));
        assert!(hung.contains("exit 124") && hung.contains("iostall: sleep  sleeps"), "{hung}");
        let busy = format!("cd $({user} mktemp -d); {user} iostall run -t 5s -- /opt/bin/workload busy yield");
        let told = installed(&format!("{busy} 2>&1 || {user} iostall report"));
        // The unit's capabilities must do for reading stacks.
        assert!(told.contains("workload is spinning") && told.contains("sched_yield") && !told.contains("left out"), "{told}");
        let endless = installed(&format!("{user} iostall run -t 10s -- python3 -c 'while True: pass' 2>&1 || echo exit $?"));
        assert!(endless.contains("python3 is spinning") && endless.contains("exit 124"), "{endless}");
        assert_eq!(installed("cat /sys/fs/cgroup/system.slice/iostall.service/memory.max"), "2147483648\n");

        let command = format!("cd /scratch; exec {user} /usr/bin/iostall run -t 10s -- workload write");
        let run = Running::start(std::process::Command::new("sh").args(["-c", &command]));
        wait_until("the job", || std::path::Path::new("/scratch/ready").exists());
        wait_until("the next sign of life", || reassured() != first);
        let daemon = || installed("systemctl show iostall -p MainPID --value");
        let before = daemon();
        installed("rm -f /bin/kill /usr/bin/kill; systemctl reload iostall");
        assert_eq!(installed(&format!("cat /proc/{}/oom_score_adj", before.trim())), "-1000\n");
        installed(&format!("echo \"backend = 'syscall'\" > /etc/iostall/iostall.toml; {install}"));
        assert_has(&installed("iostall metrics"), "backend=\"syscall\"");
        assert_ne!(daemon(), before);
        wait_until("the job to be watched again", || run.stderr().contains("watched again"));

        // The unit's capabilities must do for the debugger too.
        let job = installed("iostall status --json").split('"').nth(3).unwrap().to_owned();
        let actions = "policy.action = ['stacks', 'cat /proc/self/oom_score_adj > /scratch/score']";
        installed(&format!("echo \"{actions}\" >> /etc/iostall/iostall.toml; systemctl reload iostall; touch /scratch/stop"));
        run.finish().exits(124, "stalled");
        assert_has(&installed(&format!("iostall report {job}")), "as uid 61001");
        assert_eq!(installed("cat /scratch/score; systemctl show iostall -p NRestarts --value"), "0\n0\n");

        installed("test -e /usr/share/man/man1/iostall-run.1.gz; dpkg --no-triggers --purge iostall iostall-spank");
        installed("test ! -e /var/lib/iostall; ! systemctl is-active iostall");

        // Debian's rpm knows none of the libraries that are installed here.
        installed("rpm --install --nodeps /opt/bin/*.rpm; systemctl start iostall");
        assert_has(&installed("iostall doctor"), "a scratch job was seen, stalled and was killed");
        installed("rpm --erase --nodeps iostall iostall-spank; test ! -e /usr/libexec/iostall; ! systemctl is-active iostall");
    }
}
