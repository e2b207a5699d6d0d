//! The RoCE and veRoCE transport, with no clock, socket or thread.
