//! Where one VM keeps what is needed. Versions are told apart by the fields that they have.

use profcol_executable::ElfAddress;
use profcol_process::Memory;
use profcol_sys::{LoadBias, ProcessAddress};

use super::abi::{HOTSPOT_HEAPS, HotspotHeap, HotspotLayout, HotspotOffsets};
use super::tables::Tables;
use crate::objects::{read_array, read_value};

/// Why a VM's frames cannot be stepped.
#[derive(Debug)]
pub(crate) enum Fault {
    Starting,
    Unreadable,
    Lacks(String),
}

/// How an `nmethod` leads to one of its parts: a pointer in it or the `nmethod` itself, plus fields.
#[derive(Clone, Copy, Default)]
pub(super) struct Part {
    pub pointer: Option<u16>,
    pub offset: Option<u16>,
    pub short_offset: Option<u16>,
}

#[derive(Clone, Copy)]
pub(super) struct NmethodParts {
    pub method: u16,
    pub code: Part,
    pub metadata: Part,
    pub places: Part,
    pub places_end: Part,
    pub scopes: Part,
}

#[derive(Clone, Copy)]
pub(super) enum SourceFile {
    InPool(u16),
    InKlass(u16),
}

#[derive(Clone, Copy)]
pub(super) struct Vm {
    pub version: u32,
    pub layout: HotspotLayout,
    pub nmethod: NmethodParts,
    pub const_method_flags: u16,
    pub pool_bytes: u16,
    pub source_file: SourceFile,
    pub symbol_length: u16,
    pub symbol_body: u16,
    pub stub_list: Option<ProcessAddress>,
}

impl Tables {
    pub(crate) fn optional(&self, name: &str) -> Option<u16> {
        self.numbers.get(name).copied()
    }

    /// The first of `names` that is listed.
    pub(crate) fn any(&self, names: &[&str]) -> Result<u16, Fault> {
        names.iter().find_map(|name| self.optional(name)).ok_or_else(|| Fault::Lacks(names[0].to_owned()))
    }

    fn get(&self, name: &str) -> Result<u16, Fault> {
        self.any(&[name])
    }

    /// Java 8 gives the version of its VM, which is 25.
    pub(crate) fn version(&self, memory: &dyn Memory, bias: LoadBias) -> Result<u32, Fault> {
        let live = Live { tables: self, memory, bias };
        match live.variable("CodeCache::_heap") {
            Ok(_) => Ok(8),
            Err(_) => live.number(live.variable("Abstract_VM_Version::_vm_major_version")?),
        }
    }

    fn offsets(&self, version: u32) -> Result<HotspotOffsets, Fault> {
        Ok(HotspotOffsets {
            heap_block_bytes: self.get("HeapBlock")?,
            blob_name: self.get("CodeBlob::_name")?,
            blob_size: self.get("CodeBlob::_size")?,
            blob_header_size: self.get("CodeBlob::_header_size")?,
            blob_frame_size: self.get("CodeBlob::_frame_size")?,
            blob_frame_complete: self.get("CodeBlob::_frame_complete_offset")?,
            blob_code: self.any(&["CodeBlob::_code_begin", "CodeBlob::_code_offset"])?,
            code_is_address: self.optional("CodeBlob::_code_begin").is_some().into(),
            nmethod_bytes: self.get("nmethod")?,
            nmethod_compile_id: self.get("nmethod::_compile_id")?,
            nmethod_stubs: self.get("nmethod::_stub_offset")?,
            nmethod_exception_handler: self.get("nmethod::_exception_offset")?,
            nmethod_original_pc: self.get("nmethod::_orig_pc_offset")?,
            method_const: self.get("Method::_constMethod")?,
            const_method_bytes: self.get("ConstMethod")?,
            const_method_pool: self.get("ConstMethod::_constants")?,
            const_method_code_size: self.get("ConstMethod::_code_size")?,
            const_method_name: self.get("ConstMethod::_name_index")?,
            pool_holder: self.get("ConstantPool::_pool_holder")?,
            pool_length: self.get("ConstantPool::_length")?,
            klass_name: self.get("Klass::_name")?,
            symbol_hash: match self.optional("Symbol::_identity_hash") {
                Some(hash) => hash,
                None => self.get("Symbol::_hash_and_refcount")?.saturating_add(2),
            },
            bytecode_pointer: match version {
                ..=8 => 56,
                _ if cfg!(target_arch = "aarch64") => 72,
                _ => 64,
            },
            call_wrapper_anchor: self.get("JavaCallWrapper::_anchor")?,
            thread_anchor: self.get("JavaThread::_anchor")?,
            thread_stack_base: self.any(&["JavaThread::_stack_base", "Thread::_stack_base"])?,
            sender_register: if version < 20 { 13 } else { 19 },
            unused: 0,
        })
    }

    fn nmethod_parts(&self) -> Result<NmethodParts, Fault> {
        let from = |pointer: Option<u16>, offset: &str| {
            Ok(Part { pointer, offset: Some(self.get(offset)?), ..Part::default() })
        };
        let at = |pointer: &str| {
            self.optional(pointer).map(|it| Ok(Part { pointer: Some(it), ..Part::default() }))
        };
        let immutable = self.optional("nmethod::_immutable_data");
        let scopes = at("CompiledMethod::_scopes_data_begin")
            .unwrap_or_else(|| from(immutable, "nmethod::_scopes_data_offset"))?;
        Ok(NmethodParts {
            method: self.any(&["nmethod::_method", "CompiledMethod::_method"])?,
            code: at("CodeBlob::_code_begin").unwrap_or_else(|| from(None, "CodeBlob::_code_offset"))?,
            metadata: match (self.optional("CodeBlob::_mutable_data"), immutable) {
                (Some(mutable), _) => from(Some(mutable), "CodeBlob::_relocation_size")?,
                (None, Some(_)) => Part {
                    short_offset: Some(self.get("nmethod::_metadata_offset")?),
                    ..from(None, "CodeBlob::_data_offset")?
                },
                (None, None) => from(None, "nmethod::_metadata_offset")?,
            },
            places: from(immutable, "nmethod::_scopes_pcs_offset")?,
            places_end: if immutable.is_some() {
                scopes
            } else {
                from(None, "nmethod::_dependencies_offset")?
            },
            scopes,
        })
    }
}

/// The state of a running VM.
struct Live<'a> {
    tables: &'a Tables,
    memory: &'a dyn Memory,
    bias: LoadBias,
}

impl Live<'_> {
    fn variable(&self, name: &str) -> Result<ProcessAddress, Fault> {
        let address = self.tables.statics.get(name).ok_or_else(|| Fault::Lacks(name.to_owned()))?;
        Ok(self.bias.to_process(*address))
    }

    /// A pointer is null until the VM has got that far.
    fn pointer(&self, address: ProcessAddress) -> Result<ProcessAddress, Fault> {
        self.memory.pointer(address).filter(|pointer| pointer.0 != 0).ok_or(Fault::Starting)
    }

    fn field(&self, object: ProcessAddress, names: &[&str]) -> Result<ProcessAddress, Fault> {
        Ok(object + self.tables.any(names)?.into())
    }

    fn number(&self, address: ProcessAddress) -> Result<u32, Fault> {
        read_value(self.memory, address).ok_or(Fault::Starting)
    }

    fn heap(&self, heap: ProcessAddress) -> Result<HotspotHeap, Fault> {
        let bound = |space, side| self.pointer(self.field(self.field(heap, &[space])?, &[side])?);
        let start = bound("CodeHeap::_memory", "VirtualSpace::_low_boundary")?.0;
        let end = bound("CodeHeap::_memory", "VirtualSpace::_high_boundary")?.0;
        Ok(HotspotHeap {
            start,
            segment_map: bound("CodeHeap::_segmap", "VirtualSpace::_low_boundary")?.0,
            bytes: end.wrapping_sub(start).try_into().map_err(|_| Fault::Starting)?,
            segment_shift: self.number(self.field(heap, &["CodeHeap::_log2_segment_size"])?)?,
        })
    }

    fn heaps(&self) -> Result<[HotspotHeap; HOTSPOT_HEAPS], Fault> {
        let listed = match self.variable("CodeCache::_heap") {
            Ok(only) => vec![self.pointer(only)?],
            Err(_) => {
                let list = self.pointer(self.variable("CodeCache::_heaps")?)?;
                let count = self
                    .number(self.field(list, &["GrowableArrayBase::_len", "GenericGrowableArray::_len"])?)?;
                let first = self.pointer(self.field(list, &["GrowableArray<int>::_data"])?)?;
                read_array(self.memory, first, count.into(), HOTSPOT_HEAPS as u64).ok_or(Fault::Starting)?
            }
        };
        let mut heaps = [HotspotHeap::default(); HOTSPOT_HEAPS];
        for (heap, address) in heaps.iter_mut().zip(listed) {
            *heap = self.heap(address)?;
        }
        Ok(heaps)
    }
}

impl Vm {
    pub fn read(
        tables: &Tables,
        memory: &dyn Memory,
        bias: LoadBias,
        stub_list: Option<ElfAddress>,
    ) -> Result<Self, Fault> {
        let live = Live { tables, memory, bias };
        // The interpreter is made after the heaps and the first stubs.
        let interpreter = live.pointer(live.variable("AbstractInterpreter::_code")?)?;
        let start = live.pointer(live.field(interpreter, &["StubQueue::_stub_buffer"])?)?;
        let bytes = live.number(live.field(interpreter, &["StubQueue::_buffer_limit"])?)?;
        let version = tables.version(memory, bias)?;
        // Once the VM has filled the buffer, it gives the unused end to other code.
        let filled = live.number(live.field(interpreter, &["StubQueue::_queue_end"])?)?;
        if version >= 10 && filled != bytes {
            return Err(Fault::Starting);
        }
        Ok(Self {
            version,
            layout: HotspotLayout {
                heaps: live.heaps()?,
                interpreter_start: start.0,
                interpreter_end: (start + bytes.into()).0,
                call_stub_return: live.pointer(live.variable("StubRoutines::_call_stub_return_address")?)?.0,
                offsets: tables.offsets(version)?,
            },
            nmethod: tables.nmethod_parts()?,
            const_method_flags: tables.any(&["ConstMethod::_flags", "ConstMethod::_flags._flags"])?,
            pool_bytes: tables.get("ConstantPool")?,
            source_file: match tables.optional("ConstantPool::_source_file_name_index") {
                Some(offset) => SourceFile::InPool(offset),
                None => SourceFile::InKlass(tables.get("InstanceKlass::_source_file_name_index")?),
            },
            symbol_length: tables.get("Symbol::_length")?,
            symbol_body: tables.get("Symbol::_body")?,
            stub_list: stub_list.map(|address| bias.to_process(address)),
        })
    }

    /// Reads the VM's numbers of varying length.
    pub fn numbers<'a>(&self, bytes: &'a [u8]) -> Numbers<'a> {
        Numbers { bytes, excluded: (self.version >= 20).into() }
    }
}

pub(crate) struct Numbers<'a> {
    bytes: &'a [u8],
    /// Newer versions never write a zero byte.
    excluded: u32,
}

impl<'a> Numbers<'a> {
    pub fn without_zeros(bytes: &'a [u8]) -> Self {
        Self { bytes, excluded: 1 }
    }

    pub fn byte(&mut self) -> Option<u8> {
        self.bytes.split_off_first().copied()
    }

    pub fn unsigned(&mut self) -> Option<u32> {
        let mut sum = 0u32;
        for shift in (0..30).step_by(6) {
            let byte = self.byte()?;
            sum = sum.wrapping_add(u32::from(byte).wrapping_sub(self.excluded) << shift);
            if u32::from(byte) < 192 {
                break;
            }
        }
        Some(sum)
    }

    pub fn signed(&mut self) -> Option<i32> {
        self.unsigned().map(|zigzag| (zigzag >> 1) as i32 ^ -((zigzag & 1) as i32))
    }
}
