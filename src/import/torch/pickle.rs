//! Parses a Python pickle as data: a call is recorded with its arguments, and never executed.

use std::collections::HashMap;

use crate::error::{Result, ensure, error};

/// The maximum object count. A checkpoint with optimizer state and logs has about 50,000 objects.
const MAX_OBJECTS: usize = 1 << 22;

/// Objects refer to each other by index, so shared objects are not copied and cycles are safe.
enum PickleObject<'a> {
    Integer(i64),
    String(&'a str),
    /// A function or class, without its module.
    Global(&'a str),
    /// A tuple, a list or a set.
    Sequence(Vec<usize>),
    /// Alternating keys and values.
    Dictionary(Vec<usize>),
    Call {
        callee: usize,
        arguments: usize,
        /// The alternating keys and values that were set on the call's result.
        items: Vec<usize>,
    },
    /// A reference to data outside the pickle, such as a tensor's storage.
    PersistentId(usize),
    Bytes(&'a [u8]),
    /// A value that is not read, such as None or a float.
    Other,
}

#[derive(Default)]
pub struct Pickle<'a> {
    remaining: &'a [u8],
    objects: Vec<PickleObject<'a>>,
    stack: Vec<usize>,
    marks: Vec<usize>,
    memo: HashMap<usize, usize>,
}

impl<'a> Pickle<'a> {
    /// Parses the binary protocols, 2 to 5.
    pub fn parse(bytes: &'a [u8]) -> Result<Pickle<'a>> {
        let mut pickle = Pickle { remaining: bytes, ..Pickle::default() };
        while pickle.remaining.first() != Some(&b'.') || pickle.stack.is_empty() {
            let offset = bytes.len() - pickle.remaining.len();
            pickle.read_opcode().ok_or_else(|| {
                error!(
                    CorruptFile,
                    "the pickle is corrupt at byte {offset}; copy or save the file again"
                )
            })?;
            let object_count = pickle.objects.len().max(pickle.stack.len()).max(pickle.marks.len());
            ensure!(
                object_count <= MAX_OBJECTS,
                LimitExceeded,
                "the pickle exceeds the limit of {MAX_OBJECTS} objects"
            );
        }
        Ok(pickle)
    }

    pub fn root(&self) -> PickleValue<'_> {
        PickleValue { objects: &self.objects, index: self.stack[self.stack.len() - 1] }
    }

    fn read_bytes(&mut self, len: usize) -> Option<&'a [u8]> {
        self.remaining.split_off(..len)
    }

    fn read_uint(&mut self, width: usize) -> Option<usize> {
        Some(
            self.read_bytes(width)?
                .iter()
                .rev()
                .fold(0, |high, &byte| high << 8 | usize::from(byte)),
        )
    }

    /// Reads a little-endian length of `width` bytes, and then that many bytes.
    fn read_length_prefixed(&mut self, width: usize) -> Option<&'a [u8]> {
        self.read_uint(width).and_then(|len| self.read_bytes(len))
    }

    fn read_line(&mut self) -> Option<&'a str> {
        let len = self.remaining.iter().position(|&byte| byte == b'\n')?;
        str::from_utf8(&self.read_bytes(len + 1)?[..len]).ok()
    }

    fn pop_items(&mut self, count: usize) -> Option<Vec<usize>> {
        Some(self.stack.split_off(self.stack.len().checked_sub(count)?))
    }

    fn pop_to_mark(&mut self) -> Option<Vec<usize>> {
        let mark = self.marks.pop()?;
        self.pop_items(self.stack.len().checked_sub(mark)?)
    }

    fn extend_top(&mut self, new_items: Vec<usize>) -> Option<()> {
        match &mut self.objects[*self.stack.last()?] {
            PickleObject::Sequence(items)
            | PickleObject::Dictionary(items)
            | PickleObject::Call { items, .. } => {
                items.extend(new_items);
                Some(())
            }
            _ => None,
        }
    }

    fn memoize(&mut self, key: usize) -> Option<()> {
        (self.memo.len() < MAX_OBJECTS).then_some(())?;
        self.memo.insert(key, *self.stack.last()?);
        Some(())
    }

    /// Processes one opcode; Python's `pickletools` documents them. Returns `None` if it
    /// is invalid.
    fn read_opcode(&mut self) -> Option<()> {
        let decode_string =
            |bytes| str::from_utf8(bytes).map_or(PickleObject::Other, PickleObject::String);
        let opcode = self.read_uint(1)? as u8;
        let object = match opcode {
            0x80 => return self.read_bytes(1).map(drop),
            0x95 => return self.read_bytes(8).map(drop),
            b'(' => {
                self.marks.push(self.stack.len());
                return Some(());
            }
            // POP and BUILD. The state that BUILD would set on an object is not needed.
            b'0' | b'b' => return self.pop_items(1).map(drop),
            b'1' => return self.pop_to_mark().map(drop),
            b'a' => return self.pop_items(1).and_then(|items| self.extend_top(items)),
            b's' => return self.pop_items(2).and_then(|items| self.extend_top(items)),
            b'e' | b'u' | 0x90 => {
                return self.pop_to_mark().and_then(|items| self.extend_top(items));
            }
            b'q' => return self.read_uint(1).and_then(|key| self.memoize(key)),
            b'r' => return self.read_uint(4).and_then(|key| self.memoize(key)),
            0x94 => return self.memoize(self.memo.len()),
            b'h' | b'j' => {
                let key = self.read_uint(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key)?);
                return Some(());
            }

            b'N' => PickleObject::Other,
            0x88 | 0x89 => PickleObject::Integer((opcode == 0x88).into()),
            b'K' => PickleObject::Integer(self.read_uint(1)? as i64),
            b'M' => PickleObject::Integer(self.read_uint(2)? as i64),
            b'J' => PickleObject::Integer((self.read_uint(4)? as i32).into()),
            0x8a => match self.read_length_prefixed(1)? {
                bytes @ [.., high_byte] if bytes.len() <= 8 => {
                    let sign_extension = i64::from(high_byte.cast_signed()) >> 8;
                    PickleObject::Integer(
                        bytes.iter().rev().fold(sign_extension, |a, &b| a << 8 | i64::from(b)),
                    )
                }
                _ => PickleObject::Other,
            },
            b'G' => self.read_bytes(8).map(|_| PickleObject::Other)?,
            0x8c | b'U' => decode_string(self.read_length_prefixed(1)?),
            b'X' | b'T' => decode_string(self.read_length_prefixed(4)?),
            b'C' => PickleObject::Bytes(self.read_length_prefixed(1)?),
            b'B' | 0x8b => self.read_length_prefixed(4).map(|_| PickleObject::Other)?,
            0x8d | 0x8e | 0x96 => self.read_length_prefixed(8).map(|_| PickleObject::Other)?,

            b')' | b']' | 0x8f => PickleObject::Sequence(vec![]),
            0x85..=0x87 => PickleObject::Sequence(self.pop_items(usize::from(opcode - 0x84))?),
            b't' | b'l' | 0x91 => PickleObject::Sequence(self.pop_to_mark()?),
            b'}' => PickleObject::Dictionary(vec![]),
            b'd' => PickleObject::Dictionary(self.pop_to_mark()?),
            b'c' => PickleObject::Global(self.read_line().and_then(|_| self.read_line())?),
            0x93 => {
                match self.pop_items(2)?.iter().map(|&n| &self.objects[n]).collect::<Vec<_>>()[..] {
                    [_, &PickleObject::String(name)] => PickleObject::Global(name),
                    _ => return None,
                }
            }
            b'R' | 0x81 | 0x92 => {
                let parts = self.pop_items(if opcode == 0x92 { 3 } else { 2 })?;
                PickleObject::Call { callee: parts[0], arguments: parts[1], items: vec![] }
            }
            b'Q' => PickleObject::PersistentId(self.stack.pop()?),
            _ => return None,
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Some(())
    }
}

/// A handle to one object of a pickle.
#[derive(Clone, Copy)]
pub struct PickleValue<'a> {
    objects: &'a [PickleObject<'a>],
    index: usize,
}

impl<'a> PickleValue<'a> {
    fn with_index(self, index: usize) -> PickleValue<'a> {
        PickleValue { index, ..self }
    }

    fn object(self) -> &'a PickleObject<'a> {
        &self.objects[self.index]
    }

    pub fn as_str(self) -> Option<&'a str> {
        if let PickleObject::String(text) = self.object() { Some(text) } else { None }
    }

    /// Returns the value of a non-negative Python or NumPy integer.
    pub fn as_usize(self) -> Option<usize> {
        match *self.object() {
            PickleObject::Integer(number) => number.try_into().ok(),
            _ => self.read_numpy_integer(),
        }
    }

    /// NumPy pickles a scalar as `scalar(dtype(code), bytes)`.
    fn read_numpy_integer(self) -> Option<usize> {
        let ("scalar", arguments) = self.as_call()? else { return None };
        let type_code = arguments.item(0)?.as_call()?.1.item(0)?.as_str()?;
        let payload = arguments.item(1)?;
        let bytes: Vec<u8> = match payload.object() {
            PickleObject::Bytes(bytes) => bytes.to_vec(),
            // Protocol 2 stores bytes as `encode(text, "latin1")`.
            _ => {
                payload.as_call()?.1.item(0)?.as_str()?.chars().map(|symbol| symbol as u8).collect()
            }
        };
        let is_non_negative =
            type_code.starts_with('u') || type_code.starts_with('i') && *bytes.last()? < 0x80;
        let value = bytes.iter().rev().fold(0, |high, &byte| high << 8 | usize::from(byte));
        (is_non_negative && bytes.len() <= 8).then_some(value)
    }

    /// Returns the name of a function or class, without its module.
    pub fn as_global_name(self) -> Option<&'a str> {
        if let PickleObject::Global(name) = self.object() { Some(name) } else { None }
    }

    pub fn items(self) -> Option<impl ExactSizeIterator<Item = PickleValue<'a>>> {
        let PickleObject::Sequence(items) = self.object() else { return None };
        Some(items.iter().map(move |&index| self.with_index(index)))
    }

    pub fn item(self, position: usize) -> Option<PickleValue<'a>> {
        self.items()?.nth(position)
    }

    /// Iterates over the dictionary entries that have a string key.
    pub fn entries(self) -> impl Iterator<Item = (&'a str, PickleValue<'a>)> {
        let pairs = match self.object() {
            PickleObject::Dictionary(items) | PickleObject::Call { items, .. } => {
                items.as_chunks().0
            }
            _ => &[],
        };
        pairs.iter().filter_map(move |&[key, value]| {
            Some((self.with_index(key).as_str()?, self.with_index(value)))
        })
    }

    pub fn get(self, key: &str) -> Option<PickleValue<'a>> {
        self.entries().find(|(entry_key, _)| *entry_key == key).map(|(_, value)| value)
    }

    /// Returns the callee's name and the argument tuple of a recorded call.
    pub fn as_call(self) -> Option<(&'a str, PickleValue<'a>)> {
        let &PickleObject::Call { callee, arguments, .. } = self.object() else { return None };
        Some((self.with_index(callee).as_global_name()?, self.with_index(arguments)))
    }

    pub fn as_persistent_id(self) -> Option<PickleValue<'a>> {
        if let PickleObject::PersistentId(index) = *self.object() {
            Some(self.with_index(index))
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_are_not_executed_and_memoized_objects_are_shared() {
        // {"run": os.system("x"), "a": shared, "b": shared} with shared = [1, -2, 2**40].
        let bytes =
            b"\x80\x02}(U\x03runcos\nsystem\nU\x01x\x85RU\x01a]q\x01(K\x01J\xfe\xff\xff\xff\
                      \x8a\x06\0\0\0\0\0\x01eU\x01bh\x01u.";
        let pickle = Pickle::parse(bytes).unwrap();
        let (name, arguments) = pickle.root().get("run").unwrap().as_call().unwrap();
        assert_eq!((name, arguments.item(0).unwrap().as_str()), ("system", Some("x")));
        for key in ["a", "b"] {
            let items = pickle.root().get(key).unwrap().items().unwrap();
            assert_eq!(
                items.map(PickleValue::as_usize).collect::<Vec<_>>(),
                [Some(1), None, Some(1 << 40)]
            );
        }
        for len in 0..bytes.len() {
            assert!(Pickle::parse(&bytes[..len]).is_err(), "truncated to {len} bytes");
        }
    }
}
