//! Any bytes as a capture file, through every form of output.

#![no_main]

use std::io::{Write, sink};

use veroce_capture::{Capture, Chart, Marking};

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let Ok(mut capture) = Capture::new(file) else { return };
    let (mut chart, mut text) = (Chart::new(Marking::default()), Vec::new());
    while let Ok(Some(frame)) = capture.next_frame() {
        for record in frame.records() {
            text.clear();
            write!(text, "{record:#}").unwrap();
            serde_json::to_writer(sink(), &record).unwrap();
            chart.add(&record);
        }
    }
    write!(text, "{}", chart.summary().report(&[])).unwrap();
    chart.write_html("", &[], text).unwrap();
});
