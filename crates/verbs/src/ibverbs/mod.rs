//! libibverbs: the `ibv_*` functions.

mod absent;
mod names;
