//! Address vectors and address handles: between GIDs and the device's routes.

use std::ffi::c_int;
use std::net::IpAddr;

use veroce_device::{Device, Error};
use veroce_proto::Route;

use super::Context;
use super::domain::Pd;
use super::gids::{Gid, GidTable, destination_of};
use super::object::{Identity, Users, new_handle, object};
use super::port::PORT;
use crate::abi::*;
use crate::calls::enter;
use crate::check::linux_refuses;
use crate::errno::{Errno, Result, or_errno, or_minus_one, or_null};
use crate::explain::{During, invalid};
use crate::export::export;

export!("IBVERBS_1.1": ibv_create_ah, ibv_destroy_ah, ibv_init_ah_from_wc, ibv_create_ah_from_wc);

/// The most in one context.
pub const MAX_ADDRESS_HANDLES: u32 = 1 << 20;
const FLOW_LABEL: u32 = 0xf_ffff;
/// What we report. Packets leave with the host's own hop limit, since programs pass 1 even across routers.
pub const HOP_LIMIT: u8 = 64;
/// A completion's `sl` when its datagram came over IPv4, as mlx5 cards have it and UCX expects.
pub const SL_OVER_IPV4: u8 = 2;

#[repr(C)]
pub struct Ah {
    c: ibv_ah,
    pub route: Route,
    identity: Identity,
    _uses: [Users; 2],
}
object!(Ah starts with ibv_ah, identity);

impl From<IpAddr> for ibv_gid {
    fn from(address: IpAddr) -> Self {
        Self(match address {
            IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
            IpAddr::V6(v6) => v6.octets(),
        })
    }
}

pub fn route_of(verb: &str, device: &Device, vector: &ibv_ah_attr) -> Result<Route> {
    let ibv_global_route { dgid, flow_label, sgid_index, traffic_class, .. } = vector.grh;
    if vector.is_global == 0 {
        let help = "give the program the index of a GID that `ibv_devinfo -v` lists (often -g 0 or -x 0; an index \
                    that it does not list counts as none), or have it use librdmacm; for another card's indices, \
                    see --profile";
        return Err(invalid(
            verb,
            format_args!("RoCE has no LIDs, so ah_attr needs is_global and a GID\nhelp: {help}"),
        ));
    }
    if vector.port_num != PORT {
        return Err(invalid(verb, format_args!("ah_attr.port_num must be {PORT}")));
    }
    let table = GidTable::new(&device.interface(), device.settings());
    let Some(Gid { address: source, .. }) = table.get(sgid_index.into()) else {
        let help = "`veroce run -- ibv_devinfo -v` lists the GIDs";
        let refusal = invalid(verb, format_args!("there is no GID at index {sgid_index}\nhelp: {help}"));
        // As Linux's `rdma_get_gid_attr`, which tells an empty entry from an index past the table.
        return Err(if usize::from(sgid_index) < table.len { Errno(libc::ENODATA) } else { refusal });
    };
    let mut route = Route::new(source, destination_of(dgid.0, source));
    (route.traffic_class, route.flow_label) = (traffic_class, flow_label & FLOW_LABEL);
    Ok(route)
}

/// `None` if the route does not start at this device.
pub fn vector_of(device: &Device, route: &Route) -> Option<ibv_ah_attr> {
    let index = GidTable::new(&device.interface(), device.settings()).index_of(route.source)?;
    let grh = ibv_global_route {
        dgid: route.destination.into(),
        flow_label: route.flow_label,
        sgid_index: index.try_into().ok()?,
        hop_limit: HOP_LIMIT,
        traffic_class: route.traffic_class,
    };
    Some(ibv_ah_attr { grh, is_global: 1, port_num: PORT, ..Default::default() })
}

unsafe extern "C" fn ibv_create_ah(pd: *mut ibv_pd, vector: &ibv_ah_attr) -> *mut ibv_ah {
    const VERB: &str = "ibv_create_ah";
    or_null(|| {
        enter(VERB)?;
        // SAFETY: the verbs contract.
        let (domain, all) = unsafe { (Pd::named(VERB, pd)?, &Context::of((*pd).context).address_handles) };
        if all.count() >= MAX_ADDRESS_HANDLES as usize {
            return Err(Error::Exhausted { what: "address handles", most: MAX_ADDRESS_HANDLES }).during(VERB);
        }
        let route = route_of(VERB, domain.inner.device(), vector)?;
        domain.inner.device().check_route(&route).during(VERB)?;
        let c = ibv_ah { context: domain.c.context, pd, handle: new_handle() };
        let identity = Identity { context: c.context, handle: c.handle };
        Ok(Ah { c, route, identity, _uses: [domain.users.clone(), all.clone()] }.into_c())
    })
}

unsafe extern "C" fn ibv_destroy_ah(ah: *mut ibv_ah) -> c_int {
    // SAFETY: the verbs contract. A request copies its route when it is posted.
    or_errno(|| unsafe {
        enter("ibv_destroy_ah")?;
        Ah::named("ibv_destroy_ah", ah).map(drop).map(|()| Ah::free(ah))
    })
}

/// The route back and the hop limit, from the 40 bytes before a datagram: an IPv6 header or a GRH, or else they end in an
/// IPv4 header.
fn read_header(wc: &ibv_wc, header: &[u8; 40]) -> Option<(Route, u8)> {
    const NEXT_IS_BTH: u8 = 0x1b;
    let bytes = |at: usize| -> [u8; 4] { std::array::from_fn(|i| header[at + i]) };
    let gid = |at: usize| IpAddr::from(std::array::from_fn::<u8, 16, _>(|i| header[at + i]));
    let (may_be_ipv6, may_be_ipv4) = (header[0] >> 4 == 6, header[20] >> 4 == 4);
    if may_be_ipv4 && (wc.sl == SL_OVER_IPV4 || !may_be_ipv6) {
        let mut route = Route::new(bytes(36).into(), bytes(32).into());
        route.traffic_class = header[21];
        Some((route, header[28]))
    } else if may_be_ipv6 && [libc::IPPROTO_UDP as u8, NEXT_IS_BTH].contains(&header[6]) {
        let (first, mut route) = (u32::from_be_bytes(bytes(0)), Route::new(gid(24), gid(8)));
        (route.traffic_class, route.flow_label) = ((first >> 20) as u8, first & FLOW_LABEL);
        Some((route, header[7]))
    } else {
        None
    }
}

fn way_back(device: &Device, port: u8, wc: &ibv_wc, header: Option<&[u8; 40]>) -> Result<ibv_ah_attr> {
    const VERB: &str = "ibv_init_ah_from_wc";
    let (dlid, sl, src_path_bits) = (wc.slid, wc.sl, wc.dlid_path_bits);
    let local = ibv_ah_attr { dlid, sl, src_path_bits, port_num: port, ..Default::default() };
    if wc.wc_flags & IBV_WC_GRH == 0 {
        return Ok(local);
    }
    if port != PORT {
        return Err(invalid(VERB, format_args!("port_num must be {PORT}")));
    }
    let Some((mut route, hop_limit)) = header.and_then(|header| read_header(wc, header)) else {
        invalid(VERB, "grh must point to the first 40 bytes of the datagram's buffer");
        return Err(Errno(libc::EPROTONOSUPPORT));
    };
    if route.source.is_multicast() {
        let help = "fill in the ibv_ah_attr yourself, with the sender's GID from the header";
        linux_refuses(
            device.settings(),
            VERB,
            Errno::INVALID,
            "to find the way back from a multicast datagram",
            help,
        )?;
        let ours = device
            .interface()
            .addresses()
            .iter()
            .copied()
            .find(|ours| ours.is_ipv4() == route.source.is_ipv4());
        route.source = ours.unwrap_or(route.source);
    }
    let ibv_ah_attr { grh, .. } = vector_of(device, &route)
        .ok_or_else(|| invalid(VERB, "the GRH is not that of a datagram to this device"))?;
    Ok(ibv_ah_attr { grh: ibv_global_route { hop_limit, ..grh }, is_global: 1, ..local })
}

unsafe extern "C" fn ibv_init_ah_from_wc(
    context: *mut ibv_context,
    port: u8,
    wc: &ibv_wc,
    header: Option<&[u8; 40]>,
    out: *mut ibv_ah_attr,
) -> c_int {
    // SAFETY: the verbs contract.
    or_minus_one(|| unsafe {
        way_back(&Context::of(context).device, port, wc, header).map(|vector| out.write(vector))
    })
}

unsafe extern "C" fn ibv_create_ah_from_wc(
    pd: *mut ibv_pd,
    wc: &ibv_wc,
    header: Option<&[u8; 40]>,
    port: u8,
) -> *mut ibv_ah {
    // SAFETY: the verbs contract.
    or_null(|| unsafe {
        let ah = ibv_create_ah(pd, &way_back(Pd::of(pd).inner.device(), port, wc, header)?);
        if ah.is_null() { Err(Errno::last()) } else { Ok(ah) }
    })
}
