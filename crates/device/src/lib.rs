//! A software RDMA device with a safe verbs API, over ordinary Ethernet.

pub mod settings;
