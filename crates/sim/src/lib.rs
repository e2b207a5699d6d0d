//! A packet-level fabric simulator whose hosts run the veroce transport.
