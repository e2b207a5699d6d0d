//! Reads, decodes and diagnoses captures of RoCE and veRoCE traffic.
