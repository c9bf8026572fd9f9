//! Finding things on the charts, with a mouse, keys and fingers.

use super::Browser;
use super::browser::CTRL;
use crate::{Job, MIB, assert_says};

const BYTES: &str = "#bytes canvas";
const MAP: &str = "#map canvas";
const GO_TO_PEAK: &str = ".toolbar button:first-child";
const RESET: &str = ".toolbar button:last-child";

/// 20,003 events, of which only the 15,002nd has more than 8 MiB and a bit live: 40 MiB.
fn one_spike() -> Job {
    let churn = |times| "alloc,2,512,0 free,2,0,0 ".repeat(times);
    let spike = format!("alloc,3,{},0 free,3,0,0", 32 * MIB);
    Job::new(&format!("alloc,1,{},0 {}{spike} {}", 8 * MIB, churn(7500), churn(2500).trim_end()))
}

/// Blocks of 8, 16 and 24 MiB, one above the other, that stay for 100 events.
fn three_blocks() -> Job {
    let blocks = [1, 2, 3].map(|id| format!("alloc,{id},{},0", id * 8 * MIB));
    Job::new(&format!("{}{}", blocks.join(" "), " step,0,0,0".repeat(97)))
}

/// Where a share of a chart's time is, as a share of its canvas.
fn across(browser: &mut Browser, share: f64) -> f64 {
    let width = browser.eval("document.querySelector('canvas').clientWidth").as_f64().unwrap();
    (84.0 + share * (width - 96.0)) / width
}

#[test]
#[ignore = "needs Chromium: `cargo xtask test` runs it"]
fn the_tooltip_of_a_spike_reads_what_is_drawn() {
    let mut browser = Browser::start();
    one_spike().show(&mut browser, "replay trace.csv", 0);
    assert_says(&browser.text(".figures"), &["Peak live40.00 MiB"]);
    for share in [0.748, 0.75, 0.752] {
        let x = across(&mut browser, share);
        assert_says(&browser.hover(BYTES, [x, 0.5]), &["The most in events", "Live40.00 MiB"]);
    }
    let x = across(&mut browser, 0.76);
    assert_says(&browser.hover(BYTES, [x, 0.5]), &["Live8.00 MiB"]);
}

#[test]
#[ignore = "needs Chromium: `cargo xtask test` runs it"]
fn a_tooltip_follows_a_zoom_under_a_still_pointer() {
    let mut browser = Browser::start();
    three_blocks().show(&mut browser, "replay trace.csv", 0);
    browser.tab_to(BYTES);
    let x = across(&mut browser, 0.205);
    assert_says(&browser.hover(BYTES, [x, 0.5]), &["Event 21"]);
    assert_says(&browser.press("+"), &["Event 36"]);
    browser.scroll(BYTES, [x, 0.5], -100, CTRL);
    assert_ne!(browser.text("#bytes .range"), "25 – 75");
    assert_says(&browser.text("#tooltip"), &["Event 36"]);

    browser.tab_to(MAP);
    assert_says(&browser.hover(MAP, [0.5, 0.9]), &["Block of 8.00 MiB"]);
    assert_says(&browser.press("+"), &["Block of 16.00 MiB"]);
}

#[test]
#[ignore = "needs Chromium: `cargo xtask test` runs it"]
fn the_keys_that_the_page_names_reach_every_block() {
    let mut browser = Browser::start();
    three_blocks().show(&mut browser, "replay trace.csv", 0);
    let keys = browser.texts("#help kbd");
    for key in ["Tab", "←", "→", "↑", "↓", "Shift", "+", "-", "P", "0", "Ctrl"] {
        assert!(keys.iter().any(|named| named == key), "{key} is not among {keys:?}");
    }

    browser.tab_to(MAP);
    assert_says(&browser.press("ArrowUp"), &["Block of 24.00 MiB", "AllocatedEvent 3", "FreedNever"]);
    let walk =
        [("ArrowUp", 24), ("ArrowDown", 16), ("+ + + ArrowDown", 8), ("ArrowDown", 8), ("ArrowRight", 16)];
    for (keys, size) in walk.into_iter().chain([("ArrowRight -", 24), ("ArrowRight", 24), ("ArrowLeft", 16)])
    {
        assert_says(&browser.press(keys), &[&format!("Block of {size}.00 MiB")]);
    }
    let before = browser.text("#map .range");
    browser.press("Shift+ArrowRight");
    assert_ne!(browser.text("#map .range"), before);
    assert_says(&browser.press("0 ArrowLeft"), &["Block of"]);
    assert_eq!(browser.text("#map .range"), "0 – 100");
    assert_eq!(browser.press("Escape"), "");
    assert_says(&browser.press("ArrowLeft"), &["Block of"]);
    assert_eq!(browser.press("Tab"), "");
}

#[test]
#[ignore = "needs Chromium: `cargo xtask test` runs it"]
fn a_tap_shows_a_block_until_another_tap_and_fingers_zoom_and_pan() {
    let mut browser = Browser::phone();
    three_blocks().show(&mut browser, "replay trace.csv", 0);
    assert_says(&browser.text("#help .touch"), &["Tap", "pinch"]);
    assert_says(&browser.tap(MAP, [0.6, 0.2]), &["Block of 24.00 MiB"]);
    assert_says(&browser.tap(MAP, [0.6, 0.9]), &["Block of 8.00 MiB"]);
    assert_says(&browser.tap("#map button:first-child", [0.5, 0.5]), &["Block of 8.00 MiB"]);
    assert_eq!(browser.tap("#live h2", [0.5, 0.5]), "");
    browser.tap(RESET, [0.5, 0.5]);

    let [left, half] = [0.3, 0.5].map(|share| across(&mut browser, share));
    let fingers = |apart: f64| [[half - apart, 0.5], [half + apart, 0.5]];
    browser.touch(MAP, &[&fingers(0.1), &fingers(0.2)]);
    assert_eq!(browser.text("#map .range"), "25 – 75");
    browser.touch(MAP, &[&[[half, 0.5]], &[[left, 0.5]]]);
    assert_eq!(browser.text("#map .range"), "35 – 85");
    assert_eq!(browser.text("#tooltip"), "");
}

#[test]
#[ignore = "needs Chromium: `cargo xtask test` runs it"]
fn going_to_the_peak_zooms_in_on_it_and_describes_it() {
    let mut browser = Browser::start();
    one_spike().show(&mut browser, "replay trace.csv", 0);
    browser.click(GO_TO_PEAK);
    assert_eq!(browser.texts(".range"), ["14,801 – 15,202"; 2]);
    assert_says(&browser.text("#tooltip"), &["Event 15,002", "Live40.00 MiB"]);

    browser.click(RESET);
    browser.tab_to(MAP);
    assert_says(&browser.press("p"), &["Block of 32.00 MiB", "AllocatedEvent 15,002"]);
}

#[test]
#[ignore = "needs Chromium: `cargo xtask test` runs it"]
fn one_reset_restores_every_axis_of_every_chart() {
    let mut browser = Browser::start();
    // Where devheap runs out, the map has a time axis of its own.
    for (options, status) in [("", 0), ("--capacity 16MiB", 1)] {
        one_spike().show(&mut browser, &format!("replay trace.csv {options}"), status);
        assert_eq!(browser.texts("button").iter().filter(|label| *label == "Reset").count(), 1);
        let view =
            |browser: &mut Browser| (browser.texts(".range"), browser.picture(BYTES), browser.picture(MAP));
        let whole = view(&mut browser);
        let zoom = |browser: &mut Browser| {
            browser.click("#bytes button:first-child");
            browser.click("#map button:first-child");
            assert!(view(browser) != whole);
        };
        zoom(&mut browser);
        browser.click(RESET);
        assert!(view(&mut browser) == whole);
        zoom(&mut browser);
        browser.click(BYTES);
        browser.press("0");
        assert!(view(&mut browser) == whole);
    }
}

#[test]
#[ignore = "needs Chromium: `cargo xtask test` runs it"]
fn the_wheel_scrolls_the_page_over_a_chart_that_is_zoomed() {
    let mut browser = Browser::start();
    three_blocks().show(&mut browser, "replay trace.csv", 0);
    browser.click("#bytes button:first-child");
    browser.scroll(BYTES, [0.5, 0.5], 100, 0);
    browser.wait_until("scrollY === 100");
    browser.scroll(BYTES, [0.5, 0.5], -100, 0);
    browser.wait_until("scrollY === 0");
    assert_eq!(browser.text("#bytes .range"), "25 – 75");
}
