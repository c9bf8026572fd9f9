//! `--report`: the file, and with Chromium what a person sees in it.

mod browser;
mod narrow;
mod navigation;
mod replay;
mod run;
mod stalls;

use std::fs;

use self::browser::Browser;
use crate::Job;

/// With no space, so that it can be a word of a command line, and no slash, so that it can name a file.
const HOSTILE_NAME: &str = "<!--<script>\"'&amp;\u{202e}<img>";
const HOSTILE: &str = "</script><img src=x onerror=alert(1)><!--<script>\"'&amp;\u{202e}\n";
const HOSTILE_SHOWN: &str = "</script><img src=x onerror=alert(1)><!--<script>\"'&amp;\\u{202e}\\u{a}";

impl Job {
    /// Runs a command that must end with this status, and opens its page.
    #[track_caller]
    fn show(&self, browser: &mut Browser, line: &str, status: i32) {
        self.output(&format!("{line} --report page.html"), status);
        browser.open(&self.path("page.html"));
    }
}

#[test]
fn a_page_is_written_when_the_job_does_not_fit_but_not_for_bad_input() {
    let job = Job::new("alloc,1,8388608,0");
    job.replay("--capacity 4MiB --report page.html", 1);
    let page = fs::read_to_string(job.path("page.html")).unwrap();
    assert!(page.contains("Does not fit") && page.contains("default-src 'none'"));

    fs::write(job.path("trace.csv"), "action,id,size,stream\nfree,1,0,0\n").unwrap();
    job.replay("--report page.html", 2);
    assert_eq!(fs::read_to_string(job.path("page.html")).unwrap(), page);
}

#[test]
fn a_page_replaces_neither_the_input_nor_another_output() {
    let job = Job::bundled_graph();
    assert!(job.output("run graph.json --report graph.json", 2).1.contains("is the input too"));
    assert!(job.output("run graph.json --report out --timeline ./out", 2).1.contains("the same file"));
}

#[test]
fn a_name_adds_no_markup_to_the_file() {
    let job = Job::new("alloc,1,8,0");
    fs::copy(job.path("trace.csv"), job.path(HOSTILE_NAME)).unwrap();
    let tags = |file: &str| {
        job.output(&format!("replay {file} --report page.html"), 0);
        fs::read_to_string(job.path("page.html")).unwrap().matches('<').count()
    };
    assert_eq!(tags(HOSTILE_NAME), tags("trace.csv"));
}
