//! The files on disk: `veroce-UID/sysfs/KEY` in a temporary directory stands for `/`.
//!
//! One user's processes that see the same devices share a tree. It is changed under a lock and each file is replaced
//! whole, so a reader needs no lock. A tree that nobody has used for a day is removed when another is made.

use std::fs::{self, DirBuilder, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{env, io};

use veroce_device::testing::is_port_down;
use veroce_wire::Protocol;

use super::files::{Files, Node};
use crate::ibverbs::Listed;

const TREES: &str = "sysfs";
/// Holds a hash of what the tree says. Its time is that of the tree's last use.
const STAMP: &str = "stamp";
const UNUSED_FOR: Duration = Duration::from_secs(24 * 3600);
const WRITABLE_BY_OTHERS: u32 = 0o022;

fn our_directory() -> String {
    // SAFETY: it has no precondition.
    format!("veroce-{}", unsafe { libc::geteuid() })
}

/// Where this user's trees are, in a directory that nobody else can change. It is made only if `create`.
pub fn home(create: bool) -> Option<PathBuf> {
    // /dev/shm is first, as it is in memory, and a container with a read-only root has it too.
    ["/dev/shm".into(), env::temp_dir(), "/var/tmp".into()].into_iter().find_map(|base: PathBuf| {
        let ours = base.canonicalize().ok()?.join(our_directory());
        let make = |path: &Path| create.then(|| DirBuilder::new().mode(0o755).create(path));
        make(&ours);
        let found = ours.symlink_metadata().ok()?;
        // SAFETY: it has no precondition.
        let is_private = found.uid() == unsafe { libc::geteuid() } && found.mode() & WRITABLE_BY_OTHERS == 0;
        let home = (found.is_dir() && is_private).then(|| ours.join(TREES))?;
        make(&home);
        home.is_dir().then_some(home)
    })
}

/// A name for whatever belongs to this network namespace and `what`.
pub fn key(what: impl Hash) -> String {
    let namespace = fs::metadata("/proc/thread-self/ns/net").map(|file| file.ino()).ok();
    format!("{:016x}", BuildHasherDefault::<DefaultHasher>::new().hash_one((namespace, what)))
}

/// The path under /sys or /dev that a real path stands for, if it is in a tree.
pub fn shown_path(real: &Path) -> Option<PathBuf> {
    let mut parts = real.iter();
    parts.position(|part| part.as_encoded_bytes().starts_with(b"veroce-"))?;
    let (trees, _key) = (parts.next()?, parts.next()?);
    let shown = Path::new("/").join(parts.as_path());
    (trees == TREES && (shown.starts_with("/sys") || shown.starts_with("/dev"))).then_some(shown)
}

/// Makes the tree of these devices say what `files` do, and gives its root.
pub fn update(devices: &[Listed], files: &Files) -> Option<PathBuf> {
    let names: Vec<_> =
        devices.iter().map(|it| (it.interface.name(), it.interface.index(), &it.settings.device)).collect();
    let outcome = home(true).ok_or(io::ErrorKind::ReadOnlyFilesystem.into()).and_then(|home| {
        let kind = devices
            .first()
            .map(|it| (it.settings.protocol == Protocol::RoceV1, it.settings.profile.to_string()));
        let outages: Vec<_> = devices.iter().map(|it| is_port_down(it.interface.index())).collect();
        let root = home.join(key((names, kind, outages)));
        synchronise(&root, files).map(|()| root)
    });
    let help = "make /dev/shm or $TMPDIR writable";
    outcome
        .map_err(|error| {
            crate::explain::invalid("cannot show the devices in /sys", format!("{error}\nhelp: {help}"))
        })
        .ok()
}

fn synchronise(root: &Path, files: &Files) -> io::Result<()> {
    let (stamp, wanted) = (root.join(STAMP), key(files));
    let is_current = || fs::read_to_string(&stamp).is_ok_and(|found| found == wanted);
    if is_current() {
        return File::open(&stamp)?.set_modified(SystemTime::now());
    }
    if fs::create_dir(root).is_ok() {
        root.parent().into_iter().for_each(remove_unused);
    }
    let _lock = Lock::take(File::open(root)?)?;
    if is_current() {
        return Ok(());
    }
    // Should we be killed, the next process starts again.
    _ = fs::remove_file(&stamp);
    remove_strays(root, Path::new("/"), files)?;
    for (path, node) in files.iter().filter(|(_, node)| !matches!(node, Node::Alias(_))) {
        let real = root.join(path.strip_prefix("/").map_err(io::Error::other)?);
        real.parent().map_or(Ok(()), fs::create_dir_all)?;
        match node {
            Node::File(line) => write(&real, &format!("{line}\n"))?,
            _ if real.symlink_metadata().is_ok() => {}
            Node::Counter { .. } => write(&real, "0\n")?,
            Node::Link(target) => symlink(relative(path, target), real)?,
            Node::CharacterDevice => symlink("/dev/null", real)?,
            Node::Directory | Node::Alias(_) => fs::create_dir(real)?,
        }
    }
    write(&stamp, &wanted)
}

/// An exclusive lock on a file. It is undone explicitly, since a child forked meanwhile keeps the file open.
pub struct Lock(pub File);

impl Lock {
    pub fn take(file: File) -> io::Result<Self> {
        file.lock().map(|()| Self(file))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        _ = self.0.unlock();
    }
}

/// Replaces a file whole, with one that is read-only. One that is right stays, since `cp` and `tar` notice a new inode.
pub fn write(path: &Path, text: &str) -> io::Result<()> {
    if fs::read(path).is_ok_and(|found| found == text.as_bytes()) {
        return Ok(());
    }
    // The new file starts outside the part that is shown.
    let root = path.ancestors().find(|it| it.parent().is_some_and(|parent| parent.ends_with(TREES)));
    // SAFETY: it has no precondition.
    let new = root.ok_or(io::ErrorKind::InvalidInput)?.join(format!("new-{}", unsafe { libc::gettid() }));
    _ = fs::remove_file(&new);
    io::Write::write_all(
        &mut File::options().write(true).create_new(true).mode(0o444).open(&new)?,
        text.as_bytes(),
    )?;
    fs::rename(new, path)
}

/// Removes what is in the directory `real`, which stands for `shown`, and should not be.
fn remove_strays(real: &Path, shown: &Path, files: &Files) -> io::Result<()> {
    for entry in fs::read_dir(real)? {
        let entry = entry?;
        let (real, shown) = (entry.path(), shown.join(entry.file_name()));
        let next = files.range(shown.clone()..).next().filter(|(path, _)| path.starts_with(&shown));
        match next {
            Some((_, Node::Link(target)))
                if real.read_link().is_ok_and(|to| to != relative(&shown, target)) =>
            {
                fs::remove_file(real)?;
            }
            Some(_) if entry.file_type()?.is_dir() => remove_strays(&real, &shown, files)?,
            Some(_) => {}
            None => _ = fs::remove_dir_all(&real).or_else(|_| fs::remove_file(&real)),
        }
    }
    Ok(())
}

fn remove_unused(home: &Path) {
    for path in fs::read_dir(home).into_iter().flatten().flatten().map(|entry| entry.path()) {
        let used = path.join(STAMP).metadata().or_else(|_| path.metadata()).and_then(|it| it.modified());
        if used.is_ok_and(|used| used.elapsed().is_ok_and(|idle| idle > UNUSED_FOR)) {
            _ = fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path));
        }
    }
}

/// A link's text as sysfs writes it: up to a directory above its target, then down.
fn relative(link: &Path, target: &Path) -> PathBuf {
    let above = link.ancestors().skip(1).enumerate().find_map(|(steps, above)| {
        let down = target.strip_prefix(above).ok().filter(|down| down.file_name().is_some())?;
        Some(Path::new(&"../".repeat(steps)).join(down))
    });
    above.unwrap_or_else(|| target.to_owned())
}
