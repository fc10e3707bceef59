//! Parses HotSpot's thread dump.

use detector_client::protocol::{Frame, Stack};

/// The starts of the names of classes that are never the user's.
const RUNTIMES: [&str; 14] = [
    "java.",
    "javax.",
    "jdk.",
    "sun.",
    "com.sun.",
    "scala.",
    "kotlin.",
    "groovy.",
    "groovyx.",
    "org.codehaus.groovy.",
    "org.apache.groovy.",
    "io.netty.",
    "akka.",
    "com.google.common.",
];
const MAX_NAME_CHARACTERS: usize = 80;

#[derive(Default)]
pub struct Dump {
    pub threads: Vec<Thread>,
    /// The names of the threads in the first deadlock that the JVM has found.
    pub deadlock: Vec<String>,
}

#[derive(Default)]
pub struct Thread {
    pub name: String,
    pub is_daemon: bool,
    pub is_runnable: bool,
    pub stack: Stack,
    /// The addresses of the lock that it is blocked on, and of those that it holds.
    pub wants: Option<String>,
    pub holds: Vec<String>,
}

impl Thread {
    /// The JVM's own threads have no frames.
    pub fn keeps_jvm_alive(&self) -> bool {
        !self.is_daemon && self.stack != Stack::default()
    }

    fn add_line(&mut self, line: &str) {
        let address = || Some(line.split_once('<')?.1.split_once('>')?.0.to_owned());
        if let Some(frame) = line.strip_prefix("at ") {
            self.add_frame(frame);
        } else if let Some(state) = line.strip_prefix("java.lang.Thread.State: ") {
            self.is_runnable = state == "RUNNABLE";
        } else if ["- waiting to lock", "- waiting to re-lock", "- parking to wait for"]
            .iter()
            .any(|it| line.starts_with(it))
        {
            self.wants = address();
        } else if line.starts_with("- waiting on") {
            // `Object.wait` has released the monitor that a later line says it has locked.
            self.holds.push(format!("released {}", address().unwrap_or_default()));
        } else if let Some(address) = address().filter(|_| line.starts_with("- locked") || line.starts_with("- <")) {
            let is_released =
                self.holds.contains(&format!("released {address}")) || self.wants.as_ref() == Some(&address);
            self.holds.extend((!is_released).then_some(address));
        }
    }

    /// Such as `java.lang.Thread.sleep(java.base@17/Native Method)` or `Hangs.main(Hangs.java:25)`.
    fn add_frame(&mut self, text: &str) {
        let Some((function, source)) = text.trim_end_matches(')').split_once('(') else { return };
        let source = source.rsplit('/').next().unwrap_or(source);
        let (file, line) =
            source.split_once(':').map_or((None, None), |(file, line)| (Some(file.into()), line.parse().ok()));
        let frame = Frame { function: function.into(), file, line, address: None };
        if !RUNTIMES.iter().any(|start| function.starts_with(start)) {
            self.stack.frames.extend(Some(frame).filter(|_| !function.contains("$$Lambda")));
        } else if self.stack.frames.is_empty() {
            // The class and the method, without the package.
            let start = function.rmatch_indices('.').nth(1).map_or(0, |(at, _)| at + 1);
            self.stack.call = Some(function[start..].into());
            self.stack.library_frames.push(frame);
        }
    }
}

impl Dump {
    pub fn parse(text: &str) -> Self {
        let (threads, findings) = text.split_once("Found one Java-level deadlock:").unwrap_or((text, ""));
        let quoted = |line: &str| {
            let (name, rest) = line.strip_prefix('"')?.rsplit_once('"')?;
            Some((name.chars().take(MAX_NAME_CHARACTERS).collect::<String>(), rest.contains(" daemon ")))
        };
        let mut dump = Self::default();
        for line in threads.lines() {
            match (quoted(line), dump.threads.last_mut()) {
                (Some((name, is_daemon)), _) => dump.threads.push(Thread { name, is_daemon, ..Thread::default() }),
                (None, Some(thread)) => thread.add_line(line.trim()),
                (None, None) => {}
            }
        }
        // Outside the user's code the outermost frame is only `Thread.run`.
        for stack in dump.threads.iter_mut().map(|it| &mut it.stack).filter(|stack| stack.frames.is_empty()) {
            let is_telling = |frame: &&Frame| !["park", "Native", "wait0"].iter().any(|it| frame.function.contains(it));
            stack.call = stack.library_frames.iter().find(is_telling).map(|frame| frame.function.clone());
        }
        let cycle = findings.lines().take_while(|line| !line.starts_with("Java stack information"));
        dump.deadlock = cycle.filter_map(quoted).map(|(name, _)| name).collect();
        dump
    }

    pub fn thread(&self, name: &str) -> Option<&Thread> {
        self.threads.iter().find(|thread| thread.name == name)
    }

    pub fn owner_of_lock_for(&self, waiter: &Thread) -> Option<&Thread> {
        let lock = waiter.wants.as_ref()?;
        self.threads.iter().find(|thread| thread.holds.contains(lock))
    }
}
