//! Connection management messages.
