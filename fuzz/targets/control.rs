//! Any bytes on the control socket: a request that is taken is written as it is read back.

#![no_main]

use veroce_device::control::{DeviceReport, Request};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = serde_json::from_slice::<DeviceReport>(bytes);
    // Guessing its way into a request would take the fuzzer long, so it also gets the frame of one.
    let text = String::from_utf8_lossy(bytes);
    let changes: Vec<_> = text.split('\n').filter_map(|line| line.split_once('=')).collect();
    let framed = serde_json::json!({ "set": { "qp": null, "changes": changes } }).to_string();
    for request in [bytes, framed.as_bytes()].into_iter().filter_map(|line| Request::parse(line).ok()) {
        assert_eq!(Request::parse(&serde_json::to_vec(&request).unwrap()), Ok(request));
    }
});
