//! Why a request is refused.

use std::fmt;

macro_rules! codes {
    ($(#[$doc:meta])* $type:ident($bits:ty) { $($name:ident = $code:literal, $text:literal;)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $type(pub $bits);

        impl $type {
            $(#[doc = concat!("The code for \"", $text, "\".")] pub const $name: Self = Self($code);)*
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.0 {
                    $($code => f.write_str($text),)*
                    other => write!(f, "reason {other}"),
                }
            }
        }
    };
}

codes! {
    /// The reason in a REJ.
    RejectReason(u16) {
        NO_QP = 1, "no QP is available";
        NO_RESOURCES = 3, "no resources are available";
        TIMEOUT = 4, "the sender stopped waiting";
        UNSUPPORTED = 5, "the request is not supported";
        INVALID_COMM_ID = 6, "no such connection";
        INVALID_SERVICE_ID = 8, "nothing listens on that port";
        INVALID_TRANSPORT = 9, "that kind of QP is not supported";
        STALE_CONNECTION = 10, "the QP is still part of an earlier connection";
        INVALID_GID = 12, "the address is not the receiver's";
        INVALID_MTU = 26, "the path MTU is too large";
        INSUFFICIENT_RESPONDER_RESOURCES = 27, "too many Reads and atomics at once";
        CONSUMER = 28, "the program refused";
        VENDOR_OPTION = 35, "a vendor option is not supported";
    }
}

codes! {
    /// The status in a SIDR_REP.
    SidrStatus(u8) {
        SUCCESS = 0, "success";
        UNSUPPORTED = 1, "nothing listens on that port";
        REJECTED = 2, "the program refused";
        NO_QP = 3, "no QP is available";
    }
}
