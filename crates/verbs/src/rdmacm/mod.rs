//! librdmacm: the `rdma_*` functions.
