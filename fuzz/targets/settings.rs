//! Any text as a settings file, and as the value of any setting: what is taken prints as it is read back.

#![no_main]

use veroce_proto::{Settings, units};

fn survives_printing(settings: &Settings) {
    let mut again = Settings::default();
    for key in Settings::keys() {
        let printed = key.get(settings);
        again.set(key.name, &printed).unwrap_or_else(|error| panic!("{printed:?} is refused: {error}"));
        assert_eq!(key.get(&again), printed, "{}", key.name);
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&which, rest)) = bytes.split_first() else { return };
    let (text, mut settings) = (String::from_utf8_lossy(rest), Settings::default());
    let taken = match Settings::keys().get(usize::from(which % 64)) {
        Some(key) => settings.set(key.name, &text).map_err(|error| error.to_string()),
        None => {
            let _ = (text.parse::<units::Rate>().map(|rate| rate.to_string()), units::parse_fraction(&text));
            let _ = units::parse_size(&text).map(units::format_size);
            let _ = units::parse_duration(&text).map(units::format_duration);
            veroce_device::settings::apply_toml(&mut settings, "fuzz", &text)
                .map_err(|error| error.to_string())
        }
    };
    if taken.is_ok() {
        survives_printing(&settings);
    }
});
