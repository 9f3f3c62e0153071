//! A file layer in memory, which can fail any step, die at it, and lose power.
#![cfg_attr(fuzzing, allow(dead_code, reason = "the fuzzer injects no faults"))]

mod device;

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

pub(super) use self::device::Keep;
use self::device::{Content, Names};
use super::fs::{Access, File, Fs, IsReplaced};
use crate::runtime::sync::{Mutex, MutexGuard};

/// SplitMix64.
#[derive(Clone)]
pub(super) struct Rng(pub(super) u64);

impl Rng {
    pub(super) fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        ((mixed ^ (mixed >> 31)) % bound as u64) as usize
    }

    fn pick<'a, T>(&mut self, among: &'a [T]) -> &'a T {
        &among[self.below(among.len())]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Op {
    /// Opening, reading and listing.
    Look,
    Write,
    Trim,
    Sync,
    SyncDir,
    /// Making, renaming and removing.
    Name,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    /// This step fails.
    Fail(ErrorKind),
    /// This step fails because the process has too many files open.
    NoDescriptors,
    /// This step and all later ones fail, until `restart`.
    Die,
}

/// Is shown each step with its number, and decides its fate.
type Plan = Box<dyn FnMut(u64, Op) -> Option<Fault> + Send>;

#[derive(Clone)]
enum Node {
    File(Content),
    Dir(Names),
}

pub(super) struct Machine {
    /// Node 0 is `/`.
    nodes: Vec<Node>,
    rng: Rng,
    plan: Plan,
    pub(super) dead: bool,
    pub(super) steps: u64,
    pub(super) syncs: u64,
    pub(super) bytes_read: u64,
    pub(super) open_files: usize,
    /// How many more bytes files may grow by, if the disk has a size. Removing one gives them back.
    pub(super) room: Option<usize>,
    /// Runs, under no lock, after the fsync of a file has done its work and before it returns.
    pub(super) after_sync: Option<Arc<dyn Fn() + Send + Sync>>,
    /// A name that is not there during these steps, as if another process removed and remade it.
    pub(super) absent: Option<(&'static str, Range<u64>)>,
}

#[derive(Clone)]
pub(super) struct Sim(Arc<Mutex<Machine>>);

impl Sim {
    pub(super) fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(Machine {
            nodes: vec![Node::Dir(Names::default())],
            rng: Rng(seed),
            plan: Box::new(|_, _| None),
            dead: false,
            steps: 0,
            syncs: 0,
            bytes_read: 0,
            open_files: 0,
            room: None,
            after_sync: None,
            absent: None,
        })))
    }

    pub(super) fn fs(&self) -> Arc<dyn Fs> {
        Arc::new(self.clone())
    }

    pub(super) fn machine(&self) -> MutexGuard<'_, Machine> {
        self.0.lock()
    }

    /// Steps are numbered from here on.
    pub(super) fn plan(&self, plan: impl FnMut(u64, Op) -> Option<Fault> + Send + 'static) {
        let mut machine = self.machine();
        (machine.plan, machine.steps) = (Box::new(plan), 0);
    }

    /// Starts a new process: after a power cut, or else with the cache as the last one left it.
    pub(super) fn restart(&self, power_cut: Option<Keep>) {
        self.plan(|_, _| None);
        let machine = &mut *self.machine();
        machine.dead = false;
        for (node, keep) in machine.nodes.iter_mut().zip(power_cut.iter().cycle()) {
            match node {
                Node::File(content) => content.lose_power(*keep, &mut machine.rng),
                Node::Dir(names) => names.lose_power(*keep, &mut machine.rng),
            }
        }
    }

    /// Changes a file, or makes one, behind the store's back.
    pub(super) fn edit(&self, path: &Path, edit: impl FnOnce(&mut Vec<u8>)) {
        let mut machine = self.machine();
        let file = Node::File(Content::default());
        let node = machine.find(path).or_else(|_| machine.make(path, file));
        let content = machine.content(node.unwrap());
        edit(&mut content.cached);
        *content = Content::synced(&content.cached);
    }

    fn step(&self, op: Op) -> io::Result<MutexGuard<'_, Machine>> {
        let mut machine = self.machine();
        machine.step(op).map(|()| machine)
    }
}

fn name(path: &Path) -> String {
    path.file_name().unwrap().to_str().unwrap().to_owned()
}

impl Machine {
    fn step(&mut self, op: Op) -> io::Result<()> {
        if self.dead {
            return Err(io::Error::other("the process is dead"));
        }
        self.steps += 1;
        let fault = (self.plan)(self.steps - 1, op);
        self.dead = fault == Some(Fault::Die);
        match fault {
            None => Ok(()),
            Some(Fault::Fail(kind)) => Err(kind.into()),
            Some(Fault::NoDescriptors) => Err(io::Error::from_raw_os_error(24)),
            Some(Fault::Die) => Err(io::Error::other("the process died")),
        }
    }

    fn is_absent(&self, name: &str, step: u64) -> bool {
        matches!(&self.absent, Some((it, steps)) if *it == name && steps.contains(&step))
    }

    fn find(&self, path: &Path) -> io::Result<usize> {
        let child = |node: usize, name: &std::ffi::OsStr| match &self.nodes[node] {
            _ if self.is_absent(name.to_str()?, self.steps) => None,
            Node::Dir(names) => names.cached.get(name.to_str()?).copied(),
            Node::File(_) => None,
        };
        let node = path.iter().skip(1).try_fold(0, child);
        node.ok_or_else(|| ErrorKind::NotFound.into())
    }

    fn names(&mut self, dir: &Path) -> io::Result<&mut Names> {
        let node = self.find(dir)?;
        match &mut self.nodes[node] {
            Node::Dir(names) => Ok(names),
            Node::File(_) => Err(ErrorKind::NotADirectory.into()),
        }
    }

    fn siblings(&mut self, path: &Path) -> io::Result<&mut Names> {
        self.names(path.parent().unwrap())
    }

    fn content(&mut self, node: usize) -> &mut Content {
        match &mut self.nodes[node] {
            Node::File(content) => content,
            Node::Dir(_) => panic!("a directory was opened as a file"),
        }
    }

    fn make(&mut self, path: &Path, node: Node) -> io::Result<usize> {
        if self.find(path).is_ok() {
            return Err(ErrorKind::AlreadyExists.into());
        }
        let number = self.nodes.len();
        self.siblings(path)?
            .change(vec![(name(path), Some(number))]);
        self.nodes.push(node);
        Ok(number)
    }
}

impl Fs for Sim {
    fn open(&self, path: &Path, access: Access) -> io::Result<Arc<dyn File>> {
        let creates = access == Access::Create;
        let mut machine = self.step(if creates { Op::Name } else { Op::Look })?;
        let node = match machine.find(path) {
            Err(_) if creates => machine.make(path, Node::File(Content::default()))?,
            found => found?,
        };
        machine.open_files += 1;
        let sim = self.clone();
        Ok(Arc::new(SimFile { sim, node }))
    }

    fn len(&self, path: &Path) -> io::Result<u64> {
        let mut machine = self.step(Op::Look)?;
        let node = machine.find(path)?;
        Ok(machine.content(node).cached.len() as u64)
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        let mut machine = self.step(Op::Look)?;
        let mut names: Vec<_> = machine.names(dir)?.cached.keys().cloned().collect();
        names.retain(|name| !machine.is_absent(name, machine.steps));
        Ok(names)
    }

    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        let made = self.step(Op::Name)?.make(dir, Node::Dir(Names::default()));
        made.map(|_| ())
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        self.step(Op::SyncDir)?.names(dir).map(Names::sync)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        assert_eq!(from.parent(), to.parent());
        let mut machine = self.step(Op::Name)?;
        let node = machine.find(from)?;
        if machine.names(to).is_ok() {
            return Err(ErrorKind::DirectoryNotEmpty.into());
        }
        let change = vec![(name(from), None), (name(to), Some(node))];
        machine.siblings(to).map(|names| names.change(change))
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        let mut machine = self.step(Op::Name)?;
        let node = machine.find(path)?;
        if let Node::File(content) = &machine.nodes[node] {
            machine.room = machine.room.map(|room| room + content.cached.len());
        }
        let change = vec![(name(path), None)];
        machine.siblings(path).map(|names| names.change(change))
    }

    fn remove_tree(&self, dir: &Path) -> io::Result<()> {
        for entry in self.list(dir)?.iter().map(|entry| dir.join(entry)) {
            if self.machine().names(&entry).is_ok() {
                self.remove_tree(&entry)?;
            } else {
                self.remove_file(&entry)?;
            }
        }
        self.remove_file(dir)
    }

    fn is_write_protected(&self, _dir: &Path) -> io::Result<bool> {
        self.step(Op::Look).map(|_| false)
    }

    fn watch(&self, dir: &Path) -> io::Result<IsReplaced> {
        let machine = self.step(Op::Look)?;
        let (node, since) = (machine.find(dir)?, machine.steps);
        let (sim, dir) = (self.clone(), dir.to_owned());
        Ok(Box::new(move || {
            let machine = sim.step(Op::Look)?;
            let was_absent =
                (since..machine.steps).any(|step| machine.is_absent(&name(&dir), step));
            Ok(was_absent || machine.find(&dir).ok() != Some(node))
        }))
    }
}

struct SimFile {
    sim: Sim,
    node: usize,
}

impl File for SimFile {
    fn read_at(&self, buf: &mut [u8], at: u64) -> io::Result<usize> {
        let mut machine = self.sim.step(Op::Look)?;
        let held = machine.content(self.node).cached.get(at as usize..);
        let read = io::Read::read(&mut held.unwrap_or_default(), buf)?;
        machine.bytes_read += read as u64;
        Ok(read)
    }

    fn write_at(&self, bytes: &[u8], at: u64) -> io::Result<()> {
        let mut machine = self.sim.machine();
        let len = machine.content(self.node).cached.len();
        if let Some(room) = machine.room {
            let left = room.checked_sub((at as usize + bytes.len()).saturating_sub(len));
            machine.room = Some(left.ok_or(ErrorKind::StorageFull)?);
        }
        let (was_dead, outcome) = (machine.dead, machine.step(Op::Write));
        let mut rng = Rng(machine.rng.below(usize::MAX) as u64);
        let content = machine.content(self.node);
        match outcome {
            Ok(()) => content.write(bytes, at as usize),
            Err(_) if was_dead => {}
            Err(_) => content.write_some(bytes, at as usize, &mut rng),
        }
        outcome
    }

    fn len(&self) -> io::Result<u64> {
        Ok(self.sim.step(Op::Look)?.content(self.node).cached.len() as u64)
    }

    fn set_len(&self, len: u64) -> io::Result<()> {
        let mut machine = self.sim.step(Op::Trim)?;
        machine.content(self.node).set_len(len as usize);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let mut machine = self.sim.machine();
        if let Err(error) = machine.step(Op::Sync) {
            if !machine.dead {
                machine.content(self.node).fail_sync();
            }
            return Err(error);
        }
        machine.content(self.node).sync();
        machine.syncs += 1;
        let after = machine.after_sync.clone();
        drop(machine);
        after.inspect(|after| after());
        Ok(())
    }

    fn try_lock(&self) -> io::Result<bool> {
        self.sim.step(Op::Look).map(|_| true)
    }

    fn unlock(&self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for SimFile {
    fn drop(&mut self) {
        self.sim.machine().open_files -= 1;
    }
}
