//! libibverbs and librdmacm on the veroce device.
