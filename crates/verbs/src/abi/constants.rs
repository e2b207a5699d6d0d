//! The enumerations and flags that we use.

use std::ffi::c_int;

use super::declare::c_constants;

c_constants! {
    c_int {
        IBV_NODE_CA = 1,
        IBV_TRANSPORT_IB = 0,
        IBV_FORK_UNNEEDED = 2,
        IBV_REREG_MR_ERR_INPUT = -1,
    }
    u8 {
        IBV_LINK_LAYER_ETHERNET = 2,
        IBV_QPF_GRH_REQUIRED = 1,
    }
    u32 {
        IBV_GID_TYPE_ROCE_V1 = 1,
        IBV_GID_TYPE_ROCE_V2 = 2,
        IBV_PORT_DOWN = 1,
        IBV_PORT_ACTIVE = 4,
        IBV_PORT_CM_SUP = 1 << 16,
        IBV_PORT_IP_BASED_GIDS = 1 << 26,
        IBV_ATOMIC_GLOB = 2,
        IBV_VALUES_MASK_RAW_CLOCK = 1,
    }
    u32 {
        IBV_DEVICE_CURR_QP_STATE_MOD = 1 << 7,
        IBV_DEVICE_PORT_ACTIVE_EVENT = 1 << 10,
        IBV_DEVICE_SYS_IMAGE_GUID = 1 << 11,
        IBV_DEVICE_RC_RNR_NAK_GEN = 1 << 12,
        IBV_DEVICE_SRQ_RESIZE = 1 << 13,
        IBV_DEVICE_MEM_WINDOW = 1 << 17,
        IBV_DEVICE_XRC = 1 << 20,
        IBV_DEVICE_MEM_MGT_EXTENSIONS = 1 << 21,
        IBV_DEVICE_MEM_WINDOW_TYPE_2B = 1 << 24,
    }
    u32 {
        IBV_EVENT_CQ_ERR = 0,
        IBV_EVENT_QP_FATAL = 1,
        IBV_EVENT_COMM_EST = 4,
        IBV_EVENT_SQ_DRAINED = 5,
        IBV_EVENT_SRQ_LIMIT_REACHED = 15,
        IBV_EVENT_QP_LAST_WQE_REACHED = 16,
    }
    u32 {
        IBV_ACCESS_REMOTE_WRITE = 1 << 1,
        IBV_ACCESS_REMOTE_READ = 1 << 2,
        IBV_ACCESS_REMOTE_ATOMIC = 1 << 3,
        IBV_ACCESS_ZERO_BASED = 1 << 5,
        IBV_ACCESS_HUGETLB = 1 << 7,
        IBV_ACCESS_OPTIONAL_RANGE = 0x3ff0_0000,
        IBV_REREG_MR_CHANGE_TRANSLATION = 1 << 0,
        IBV_REREG_MR_CHANGE_PD = 1 << 1,
        IBV_REREG_MR_CHANGE_ACCESS = 1 << 2,
        IBV_MW_TYPE_1 = 1,
        IBV_MW_TYPE_2 = 2,
        IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS = 1 << 0,
        IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT = 1 << 1,
    }
    u32 {
        IBV_ODP_SUPPORT = 1 << 0,
        IBV_ODP_SUPPORT_IMPLICIT = 1 << 1,
        IBV_ODP_SUPPORT_SEND = 1 << 0,
        IBV_ODP_SUPPORT_RECV = 1 << 1,
        IBV_ODP_SUPPORT_WRITE = 1 << 2,
        IBV_ODP_SUPPORT_READ = 1 << 3,
        IBV_ODP_SUPPORT_ATOMIC = 1 << 4,
        IBV_ODP_SUPPORT_SRQ_RECV = 1 << 5,
        IBV_ADVISE_MR_ADVICE_PREFETCH = 0,
        IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE = 1,
        IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT = 2,
        IBV_ADVISE_MR_FLAG_FLUSH = 1 << 0,
    }
    u32 {
        IBV_CQ_INIT_ATTR_MASK_FLAGS = 1 << 0,
        IBV_CQ_INIT_ATTR_MASK_PD = 1 << 1,
        IBV_CREATE_CQ_ATTR_SINGLE_THREADED = 1 << 0,
        IBV_SRQ_MAX_WR = 1 << 0,
        IBV_SRQ_LIMIT = 1 << 1,
        IBV_CQ_ATTR_MODERATE = 1 << 0,
        IBV_SRQT_BASIC = 0,
        IBV_SRQT_XRC = 1,
        IBV_SRQT_TM = 2,
        IBV_SRQ_INIT_ATTR_TYPE = 1 << 0,
        IBV_SRQ_INIT_ATTR_PD = 1 << 1,
        IBV_SRQ_INIT_ATTR_XRCD = 1 << 2,
        IBV_SRQ_INIT_ATTR_CQ = 1 << 3,
        IBV_XRCD_INIT_ATTR_FD = 1 << 0,
        IBV_XRCD_INIT_ATTR_OFLAGS = 1 << 1,
    }
    u64 {
        IBV_WC_STANDARD_FLAGS = 0x7f,
        IBV_QP_EX_WITH_ATOMIC_WRITE = 1 << 12,
        IBV_WC_EX_WITH_COMPLETION_TIMESTAMP = 1 << 7,
        IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK = 1 << 11,
    }
    u32 {
        IBV_QPT_RC = 2,
        IBV_QPT_UC = 3,
        IBV_QPT_UD = 4,
        IBV_QPT_RAW_PACKET = 8,
        IBV_QPT_XRC_SEND = 9,
        IBV_QPT_XRC_RECV = 10,
        IBV_QPT_DRIVER = 0xff,
        IBV_QPS_INIT = 1,
        IBV_QPS_RTR = 2,
        IBV_QPS_RTS = 3,
        IBV_QPS_ERR = 6,
        IBV_QP_INIT_ATTR_PD = 1 << 0,
        IBV_QP_INIT_ATTR_XRCD = 1 << 1,
        IBV_QP_INIT_ATTR_CREATE_FLAGS = 1 << 2,
        IBV_QP_INIT_ATTR_SEND_OPS_FLAGS = 1 << 6,
        IBV_QP_OPEN_ATTR_NUM = 1 << 0,
        IBV_QP_OPEN_ATTR_XRCD = 1 << 1,
        IBV_QP_OPEN_ATTR_CONTEXT = 1 << 2,
        IBV_QP_OPEN_ATTR_TYPE = 1 << 3,
    }
    u32 {
        IBV_QP_STATE = 1 << 0,
        IBV_QP_CUR_STATE = 1 << 1,
        IBV_QP_EN_SQD_ASYNC_NOTIFY = 1 << 2,
        IBV_QP_ACCESS_FLAGS = 1 << 3,
        IBV_QP_PKEY_INDEX = 1 << 4,
        IBV_QP_PORT = 1 << 5,
        IBV_QP_QKEY = 1 << 6,
        IBV_QP_AV = 1 << 7,
        IBV_QP_PATH_MTU = 1 << 8,
        IBV_QP_TIMEOUT = 1 << 9,
        IBV_QP_RETRY_CNT = 1 << 10,
        IBV_QP_RNR_RETRY = 1 << 11,
        IBV_QP_RQ_PSN = 1 << 12,
        IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13,
        IBV_QP_ALT_PATH = 1 << 14,
        IBV_QP_MIN_RNR_TIMER = 1 << 15,
        IBV_QP_SQ_PSN = 1 << 16,
        IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17,
        IBV_QP_PATH_MIG_STATE = 1 << 18,
        IBV_QP_CAP = 1 << 19,
        IBV_QP_DEST_QPN = 1 << 20,
    }
    u32 {
        IBV_WR_RDMA_WRITE = 0,
        IBV_WR_RDMA_WRITE_WITH_IMM = 1,
        IBV_WR_SEND = 2,
        IBV_WR_SEND_WITH_IMM = 3,
        IBV_WR_RDMA_READ = 4,
        IBV_WR_ATOMIC_CMP_AND_SWP = 5,
        IBV_WR_ATOMIC_FETCH_AND_ADD = 6,
        IBV_WR_LOCAL_INV = 7,
        IBV_WR_BIND_MW = 8,
        IBV_WR_SEND_WITH_INV = 9,
        IBV_WR_ATOMIC_WRITE = 15,
        IBV_SEND_FENCE = 1 << 0,
        IBV_SEND_SIGNALED = 1 << 1,
        IBV_SEND_SOLICITED = 1 << 2,
        IBV_SEND_INLINE = 1 << 3,
    }
    u32 {
        IBV_WC_GRH = 1 << 0,
        IBV_WC_WITH_IMM = 1 << 1,
        IBV_WC_WITH_INV = 1 << 3,
    }
}

// These came after rdma-core 44, whose headers therefore cannot check them.
pub const IBV_QP_EX_WITH_FLUSH: u64 = 1 << 11;
pub const IBV_FLUSH_GLOBAL: u8 = 1 << 0;
pub const IBV_FLUSH_PERSISTENT: u8 = 1 << 1;
pub const IBV_FLUSH_RANGE: u8 = 0;
pub const IBV_FLUSH_MR: u8 = 1;
pub const IBV_ODP_SUPPORT_FLUSH: u32 = 1 << 6;
pub const IBV_ODP_SUPPORT_ATOMIC_WRITE: u32 = 1 << 7;
pub const IB_UVERBS_DEVICE_FLUSH_GLOBAL: u64 = 1 << 38;
pub const IB_UVERBS_DEVICE_FLUSH_PERSISTENT: u64 = 1 << 39;
pub const IB_UVERBS_DEVICE_ATOMIC_WRITE: u64 = 1 << 40;

/// The library casts these, in place of translating them.
#[test]
fn the_devices_enumerations_have_the_values_of_verbs() {
    use veroce_device::EventKind as E;
    use veroce_proto::{Access as A, Completed as C, QpState as Q, Status as S};
    macro_rules! claims {
        ($($prefix:literal: $($name:ident = $value:expr),+;)+) => {
            [$($(format!("IBV_{}_{} == {}", $prefix, stringify!($name), $value as i64)),+),+]
        };
    }
    super::declare::assert_in_c(&claims! {
        "ACCESS": LOCAL_WRITE = A::LOCAL_WRITE.bits(), REMOTE_WRITE = A::REMOTE_WRITE.bits(),
            REMOTE_READ = A::REMOTE_READ.bits(), REMOTE_ATOMIC = A::REMOTE_ATOMIC.bits(),
            MW_BIND = A::BIND_WINDOW.bits(), ZERO_BASED = A::ZERO_BASED.bits(), ON_DEMAND = A::ON_DEMAND.bits();
        "QPS": RESET = Q::Reset, INIT = Q::Init, RTR = Q::ReadyToReceive, RTS = Q::ReadyToSend,
            SQD = Q::Draining, SQE = Q::SendError, ERR = Q::Error;
        "WC": SEND = C::Send, RDMA_WRITE = C::Write, RDMA_READ = C::Read, COMP_SWAP = C::CompareSwap,
            FETCH_ADD = C::FetchAdd, BIND_MW = C::Bind, LOCAL_INV = C::Invalidate, RECV = C::Receive,
            RECV_RDMA_WITH_IMM = C::ReceiveWrite, ATOMIC_WRITE = C::AtomicWrite;
        "WC": SUCCESS = S::Success, LOC_LEN_ERR = S::LocalLength, LOC_QP_OP_ERR = S::LocalOperation,
            LOC_PROT_ERR = S::LocalProtection, WR_FLUSH_ERR = S::Flushed, MW_BIND_ERR = S::WindowBind,
            REM_INV_REQ_ERR = S::RemoteInvalidRequest, REM_ACCESS_ERR = S::RemoteAccess,
            REM_OP_ERR = S::RemoteOperation, RETRY_EXC_ERR = S::RetryExceeded,
            RNR_RETRY_EXC_ERR = S::RnrRetryExceeded, LOC_ACCESS_ERR = S::LocalAccess;
        "EVENT": CQ_ERR = E::CqOverrun, QP_FATAL = E::QpFatal,
            QP_REQ_ERR = E::InvalidRequest, QP_ACCESS_ERR = E::AccessViolation,
            COMM_EST = E::Established, SQ_DRAINED = E::SendQueueDrained, PORT_ACTIVE = E::PortUp,
            PORT_ERR = E::PortDown, SRQ_LIMIT_REACHED = E::SrqLimitReached,
            QP_LAST_WQE_REACHED = E::LastReceiveTaken, GID_CHANGE = E::AddressesChanged;
    });
}
