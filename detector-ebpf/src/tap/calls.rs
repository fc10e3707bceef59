//! Describes a system call by its arguments.

use aya_ebpf::helpers::generated::bpf_probe_read_user_str;
use detector_common::CALLS_PER_ABI;
use detector_common::tap::{PATH_BYTES, Shape, ShapeTable, Subscribers, record_kind};

use super::budget::{MAY_BE_TEXT, admit};
use super::operations::{change, copy, current_directory, inode_identity, opaque, read, sync};
use super::records::{Subject, send};
use super::text::write;
use crate::calls::Registers;
use crate::files::file_of;
use crate::kernel::{self, at, hash, pointer, supplied};

#[unsafe(no_mangle)]
static SHAPES: ShapeTable = [[Shape::Opaque; 2]; CALLS_PER_ABI];

/// What a message is taken to hold.
const PACKET_BYTES: u64 = 1500;
const AT_FDCWD: u32 = -100i32 as u32;

#[unsafe(export_name = "tap_system_call")]
#[inline(never)]
pub extern "C" fn system_call(subscribers: u64, address: u64, result: i64) -> u64 {
    let (registers, number) = (Registers::at(address), kernel::read::<u32>(at!(address, regs_call_number)));
    let Some([native, compat]) = SHAPES.get(number as usize) else { return 0 };
    let shapes = [supplied(native), supplied(compat)];
    let (argument, file) = (|position| registers.argument(position), |position| registers.file(position).address());
    let (way, length, first) = (u64::from(number), result as u64, file(0));
    let position = || kernel::read::<u64>(at!(first, file_position));
    let paths = |directories, path, other_path| change_by_path(subscribers, hash([way, directories]), path, other_path);
    match if registers.compat { shapes[1] } else { shapes[0] } {
        Shape::Opaque => opaque(subscribers, first, length, MAY_BE_TEXT),
        Shape::Messages => opaque(subscribers, first, length * PACKET_BYTES, MAY_BE_TEXT),
        Shape::Read => read(subscribers, first, position(), length),
        // A position of -1 stands for the file's own.
        Shape::ReadAt => read(subscribers, first, hash([argument(3), position()]), length),
        Shape::Write => write(subscribers, first, argument(1), length, 0),
        Shape::WriteVector => write(subscribers, first, argument(1), length, argument(2)),
        Shape::Sendfile => copy(subscribers, file(1), first, length),
        Shape::Splice => copy(subscribers, first, file(2), length),
        Shape::Sync => sync(subscribers, first),
        Shape::Open => change(subscribers, way, pointer(at!(file_of(result as u32), file_dentry)), 0),
        Shape::ChangeFile => change(subscribers, way, pointer(at!(first, file_dentry)), 0),
        Shape::Path => paths(directory(AT_FDCWD), argument(0), 0),
        Shape::TwoPaths => paths(directory(AT_FDCWD), argument(0), argument(1)),
        Shape::PathAt => paths(directory(argument(0) as u32), argument(1), 0),
        Shape::TwoPathsAt => {
            paths(hash([directory(argument(0) as u32), directory(argument(2) as u32)]), argument(1), argument(3))
        }
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn directory(descriptor: u32) -> u64 {
    if descriptor == AT_FDCWD {
        current_directory()
    } else {
        inode_identity(pointer(at!(file_of(descriptor), file_inode)))
    }
}

/// A path is null where the call takes none, or works on its descriptor.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn change_by_path(subscribers: u64, identity: u64, path: u64, other_path: u64) -> u64 {
    let subscribers = admit(subscribers, 0, 0, 0);
    if Subscribers(subscribers).is_empty() {
        return subscribers;
    }
    let read_whole = |target: &mut [u8; PATH_BYTES], path: u64| {
        // SAFETY: the helper checks the address, writes at most the length given, and leaves zeros if it fails.
        let length = unsafe { bpf_probe_read_user_str(target.as_mut_ptr().cast(), PATH_BYTES as u32, path as _) };
        path == 0 || (0..PATH_BYTES as i64).contains(&length)
    };
    send::<{ 2 * PATH_BYTES }>(
        subscribers,
        Subject { kind: record_kind::PATHS, identity, stream: 0, bytes: 0, entry: 0 },
        |payload| {
            let ([first, second], _) = payload.as_chunks_mut() else { return None };
            (read_whole(first, path) && read_whole(second, other_path)).then_some(2 * PATH_BYTES as u16)
        },
    )
}
