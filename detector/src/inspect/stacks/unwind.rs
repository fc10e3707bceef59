//! Walks a native stack by the `.eh_frame` tables, which every program has, with or without debug information.

use addr2line::gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, EndianSlice, EvaluationResult, FrameDescriptionEntry, NativeEndian,
    Register, RegisterRule, UnwindContext, UnwindExpression, UnwindSection, Value,
};

use super::capture::Snapshot;
use crate::inspect::address_space::{AddressSpace, Location};

const MAX_DEPTH: usize = 256;
const MAX_EXPRESSION_STEPS: u32 = 64;
/// How large a frame may be, and how many guesses are followed, when its frame pointer has to be found.
const SEARCHED_BYTES: usize = 1 << 20;
const MAX_GUESSES: usize = 16;

/// DWARF's numbers for the frame pointer, the stack pointer and the return address, and the bits of an address.
#[cfg(target_arch = "x86_64")]
const ABI: (usize, usize, usize, u64) = (6, 7, 16, u64::MAX);
#[cfg(target_arch = "aarch64")]
const ABI: (usize, usize, usize, u64) = (29, 31, 30, (1 << 48) - 1);
const FRAME_POINTER: usize = ABI.0;
const STACK_POINTER: usize = ABI.1;
const RETURN_ADDRESS: usize = ABI.2;
const ADDRESS_BITS: u64 = ABI.3;

type Bytes = EndianSlice<'static, NativeEndian>;

#[derive(Clone, Copy)]
struct State {
    /// Inside the instruction that is running, or inside the call that will return.
    instruction: u64,
    registers: [Option<u64>; 32],
}

enum Step {
    Caller(Box<State>),
    Outermost,
    Lost,
}

struct Walker<'a> {
    snapshot: &'a Snapshot,
    space: &'a AddressSpace<'a>,
}

/// Innermost first.
pub fn unwind(snapshot: &Snapshot, space: &AddressSpace) -> Vec<Location> {
    let mut registers = [None; 32];
    registers[STACK_POINTER] = Some(snapshot.stack_pointer);
    registers[FRAME_POINTER] = snapshot.frame_pointer;
    registers[RETURN_ADDRESS] = snapshot.link;
    Walker { snapshot, space }.walk(State { instruction: snapshot.instruction, registers }, true).0
}

impl Walker<'_> {
    /// Also returns whether it has reached the thread's first frame.
    fn walk(&self, mut state: State, may_guess: bool) -> (Vec<Location>, bool) {
        let mut found = Vec::new();
        while let Some(location) = self.space.locate(state.instruction).filter(|_| found.len() < MAX_DEPTH) {
            found.push(location.clone());
            match self.step(&state, &location) {
                Step::Caller(caller) => state = *caller,
                Step::Outermost => return (found, true),
                Step::Lost if may_guess && state.registers[FRAME_POINTER].is_none() => {
                    let guesses = self.frame_pointers(state.registers[STACK_POINTER].unwrap_or(0), &location);
                    let rest = guesses.into_iter().find_map(|pointer| {
                        state.registers[FRAME_POINTER] = Some(pointer);
                        Some(self.walk(state, false)).filter(|(_, is_whole)| *is_whole)
                    });
                    found.extend(rest.into_iter().flat_map(|(frames, _)| frames).skip(1));
                    break;
                }
                Step::Lost => break,
            }
        }
        (found, false)
    }

    /// Unoptimized code keeps its frame in a register that `/proc` does not show. That points just below the address
    /// to which the function will return, so look for addresses that follow a call which can have led here.
    fn frame_pointers(&self, stack_pointer: u64, callee: &Location) -> Vec<u64> {
        let Some((_, _, entry)) = tables_for(callee) else { return Vec::new() };
        // The job controls every register, and so every address here.
        let start = stack_pointer.checked_next_multiple_of(16).filter(|it| *it < u64::MAX - 2 * SEARCHED_BYTES as u64);
        let Some(start) = start else { return Vec::new() };
        let stack = self.space.memory.read(start, SEARCHED_BYTES);
        let pairs = stack.as_chunks::<8>().0.as_chunks::<2>().0.iter().zip((start..).step_by(16));
        let may_return_to = |address: u64| {
            let Some(caller) = self.space.locate(address) else { return false };
            let Ok(code) = <[u8; 8]>::try_from(self.space.memory.read(address.wrapping_sub(8), 8)) else {
                return false;
            };
            match (direct_call(code, caller.address), std::rc::Rc::ptr_eq(&caller.module, &callee.module)) {
                (Some(target), true) if target == entry.initial_address() => true,
                (Some(target), _) => [".plt", ".plt.sec", ".plt.got"].iter().any(|name| {
                    caller.module.section(name).is_some_and(|(at, it)| target.wrapping_sub(at) < it.len() as u64)
                }),
                (None, _) => is_indirect_call(code),
            }
        };
        let likely = pairs.filter(|([_, address], _)| may_return_to(u64::from_ne_bytes(*address) & ADDRESS_BITS));
        likely.map(|(_, at)| at).take(MAX_GUESSES).collect()
    }

    fn word(&self, address: u64) -> Option<u64> {
        let offset = address.checked_sub(self.snapshot.stack_pointer).map(|offset| offset as usize);
        let copied = offset.and_then(|offset| self.snapshot.stack.get(offset..)?.first_chunk());
        copied.map(|bytes| u64::from_ne_bytes(*bytes)).or_else(|| self.space.memory.word(address))
    }

    fn step(&self, state: &State, location: &Location) -> Step {
        let Some((section, bases, entry)) = tables_for(location) else { return Step::Lost };
        let mut context = UnwindContext::new();
        let Ok(row) = entry.unwind_info_for_address(&section, &bases, &mut context, location.address) else {
            return Step::Lost;
        };
        if row.register(Register(RETURN_ADDRESS as u16)) == Some(RegisterRule::Undefined) {
            return Step::Outermost;
        }
        let value = |register: Register| *state.registers.get(usize::from(register.0))?;
        let evaluate = |expression: UnwindExpression<usize>, initial: Option<u64>| {
            let mut evaluation = expression.get(&section).ok()?.evaluation(entry.cie().encoding());
            evaluation.set_max_iterations(MAX_EXPRESSION_STEPS);
            if let Some(value) = initial {
                evaluation.set_initial_value(value);
            }
            let mut result = evaluation.evaluate();
            loop {
                result = match result.ok()? {
                    EvaluationResult::Complete => return evaluation.value_result()?.to_u64(u64::MAX).ok(),
                    EvaluationResult::RequiresMemory { address, .. } => {
                        evaluation.resume_with_memory(Value::Generic(self.word(address)?))
                    }
                    EvaluationResult::RequiresRegister { register, .. } => {
                        evaluation.resume_with_register(Value::Generic(value(register)?))
                    }
                    _ => return None,
                };
            }
        };
        let frame = match *row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => value(register).map(|it| it.wrapping_add_signed(offset)),
            CfaRule::Expression(expression) => evaluate(expression, None),
        };
        let Some(frame) = frame else { return Step::Lost };
        let mut registers: [Option<u64>; 32] =
            std::array::from_fn(|index| match row.register(Register(index as u16)) {
                None | Some(RegisterRule::SameValue) => state.registers[index],
                Some(RegisterRule::Offset(offset)) => self.word(frame.wrapping_add_signed(offset)),
                Some(RegisterRule::ValOffset(offset)) => Some(frame.wrapping_add_signed(offset)),
                Some(RegisterRule::Register(other)) => value(other),
                Some(RegisterRule::Expression(expression)) => {
                    evaluate(expression, Some(frame)).and_then(|it| self.word(it))
                }
                Some(RegisterRule::ValExpression(expression)) => evaluate(expression, Some(frame)),
                Some(_) => None,
            });
        registers[STACK_POINTER] = Some(frame);
        match registers[RETURN_ADDRESS].take().map(|address| address & ADDRESS_BITS) {
            None => Step::Lost,
            Some(0) => Step::Outermost,
            // A call returns to the instruction after it, which may be of the next line. A signal returns to its own.
            Some(address) => {
                let instruction = address - u64::from(!entry.is_signal_trampoline());
                Step::Caller(Box::new(State { instruction, registers }))
            }
        }
    }
}

fn tables_for(location: &Location) -> Option<(EhFrame<Bytes>, BaseAddresses, FrameDescriptionEntry<Bytes>)> {
    let (address, bytes) = location.module.section(".eh_frame")?;
    let (section, bases) = (EhFrame::new(bytes, NativeEndian), BaseAddresses::default().set_eh_frame(address));
    let entry = match location.module.section(".eh_frame_hdr") {
        Some((address, bytes)) => {
            let bases = bases.clone().set_eh_frame_hdr(address);
            let index = EhFrameHdr::new(bytes, NativeEndian).parse(&bases, 8).ok()?;
            index.table()?.fde_for_address(&section, &bases, location.address, EhFrame::cie_from_offset)
        }
        // A static program has no index.
        None => section.fde_for_address(&bases, location.address, EhFrame::cie_from_offset),
    };
    Some((section, bases, entry.ok()?))
}

/// `code` is what comes before `return_address`. Returns the address that it calls.
fn direct_call(code: [u8; 8], return_address: u64) -> Option<u64> {
    let last = u32::from_le_bytes([code[4], code[5], code[6], code[7]]);
    if cfg!(target_arch = "x86_64") {
        (code[3] == 0xe8).then(|| return_address.wrapping_add_signed(i64::from(last as i32)))
    } else {
        (last >> 26 == 0b100101).then(|| return_address.wrapping_add_signed(i64::from((last << 6) as i32 >> 4) - 4))
    }
}

fn is_indirect_call(code: [u8; 8]) -> bool {
    if cfg!(target_arch = "x86_64") {
        // The opcode, and then a byte whose middle bits select `call`. The operand takes up to five more.
        [2, 3, 4, 6, 7].into_iter().any(|length| code[8 - length] == 0xff && (code[9 - length] >> 3) & 7 == 2)
    } else {
        u32::from_le_bytes([code[4], code[5], code[6], code[7]]) & 0xffff_fc1f == 0xd63f_0000
    }
}
