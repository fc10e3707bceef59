//! Describes a system call by its arguments.

use detector_common::CALLS_PER_ABI;
use detector_common::tap::{PATH_BYTES, Shape, ShapeTable, Subscribers, record_kind};

use super::budget::admit;
use super::operations::{OPERATION, change, copy, inode_identity, lookup, opaque, opened, read, sync};
use super::records::{Subject, copy_path, send};
use super::text::write;
use crate::calls::Registers;
use crate::files::file_of;
use crate::kernel::{self, at, hash, pointer, supplied};
use crate::lookups::{AT_FDCWD, directory_inode};

#[unsafe(no_mangle)]
static SHAPES: ShapeTable = [[Shape::Opaque; 2]; CALLS_PER_ABI];

/// What a message is taken to hold.
const PACKET_BYTES: u64 = 1500;

#[unsafe(export_name = "tap_system_call")]
#[inline(never)]
pub extern "C" fn system_call(subscribers: u64, address: u64, result: i64) -> u64 {
    let (registers, number) = (Registers::at(address), kernel::read::<u32>(at!(address, regs_call_number)));
    let Some([native, compat]) = SHAPES.get(number as usize) else { return 0 };
    let shapes = [supplied(native), supplied(compat)];
    let (argument, file) = (|position| registers.argument(position), |position| registers.file(position).address());
    let (way, length, first) = (u64::from(number), result as u64, file(0));
    let position = || kernel::read::<u64>(at!(first, file_position));
    let shape = if registers.compat { shapes[1] } else { shapes[0] };
    let paths = |directories, path, other_path| {
        let unlinks = matches!(shape, Shape::Removal | Shape::Renaming | Shape::RemovalAt | Shape::RenamingAt);
        let kind = if unlinks { record_kind::UNLINKING_PATHS } else { record_kind::PATHS };
        change_by_path(subscribers, kind.into(), hash([way, directories]), path, other_path)
    };
    match shape {
        Shape::Opaque => opaque(subscribers, first, length),
        Shape::Messages => opaque(subscribers, first, length * PACKET_BYTES),
        Shape::Read => read(subscribers, first, position(), length),
        // A position of -1 stands for the file's own.
        Shape::ReadAt => read(subscribers, first, hash([argument(3), position()]), length),
        Shape::Write => write(subscribers, first, argument(1), length, 0),
        Shape::WriteVector => write(subscribers, first, argument(1), length, argument(2)),
        Shape::Sendfile => copy(subscribers, file(1), first, length),
        Shape::Splice => copy(subscribers, first, file(2), length),
        Shape::Sync => sync(subscribers, first),
        Shape::Open => opened(subscribers, way, file_of(result as u32)),
        Shape::ChangeFile => change(subscribers, OPERATION, way, pointer(at!(first, file_dentry)), 0),
        Shape::Path | Shape::Removal => paths(directory(AT_FDCWD), argument(0), 0),
        Shape::TwoPaths | Shape::Renaming => paths(directory(AT_FDCWD), argument(0), argument(1)),
        Shape::PathAt | Shape::RemovalAt => paths(directory(argument(0) as u32), argument(1), 0),
        Shape::Lookup => lookup(subscribers, AT_FDCWD, argument(0), result),
        Shape::LookupAt => lookup(subscribers, argument(0) as u32, argument(1), result),
        Shape::TwoPathsAt | Shape::RenamingAt => {
            paths(hash([directory(argument(0) as u32), directory(argument(2) as u32)]), argument(1), argument(3))
        }
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn directory(descriptor: u32) -> u64 {
    inode_identity(directory_inode(descriptor))
}

/// A path is null where the call takes none, or works on its descriptor.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn change_by_path(subscribers: u64, kind: u32, identity: u64, path: u64, other_path: u64) -> u64 {
    let subscribers = admit(subscribers, 0, 0, 0);
    if Subscribers(subscribers).is_empty() {
        return subscribers;
    }
    send::<{ 2 * PATH_BYTES }>(
        subscribers,
        Subject { kind: kind as u16, identity, stream: 0, bytes: 0, entry: 0 },
        |payload| {
            let ([first, second], _) = payload.as_chunks_mut() else { return None };
            (copy_path(first, path) && copy_path(second, other_path)).then_some(2 * PATH_BYTES as u16)
        },
    )
}
