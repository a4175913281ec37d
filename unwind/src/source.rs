use gimli::{BaseAddresses, EhFrameHdr, LittleEndian};
use object::elf::PT_GNU_EH_FRAME;
use profcol_executable::{Elf, ElfAddress, Error, Executable, FileOffset};

use crate::aarch64::Aarch64;
use crate::architecture::Architecture;
use crate::x86_64::X86_64;

/// All are compiled on every machine, so that each can be tested anywhere.
const ARCHITECTURES: [&dyn Architecture; 2] = [&X86_64, &Aarch64];
/// Go's table is not read as a whole, but listing a function takes three times this.
const BYTES_PER_GO_FUNCTION: u64 = 20;
const BYTES_PER_LISTED_FUNCTION: u64 = 48;

/// What a file's table is made from.
pub struct Source<'a> {
    pub(crate) executable: &'a Executable,
    pub(crate) architecture: &'static dyn Architecture,
    pub(crate) eh_frame: (ElfAddress, Vec<u8>),
    pub(crate) debug_frame: Vec<u8>,
    pub(crate) sframe: (ElfAddress, Vec<u8>),
    /// Of each section. An entry can be smaller than what listing it takes.
    pub(crate) max_functions: usize,
    failed_reads: u64,
}

impl<'a> Source<'a> {
    /// Reads at most `limit` bytes. Sections other than `.eh_frame` are left out if they do not fit.
    pub fn read(executable: &'a Executable, limit: u64) -> Result<Self, Error> {
        let elf = &executable.elf;
        let architecture = ARCHITECTURES.into_iter().find(|it| it.machine() == elf.machine);
        let architecture = architecture.ok_or(Error::ForeignMachine(elf.machine))?;
        let failed_reads = elf.contents.failed_reads();
        let size = executable.go.as_ref().map_or(0, |go| go.function_count * BYTES_PER_GO_FUNCTION);
        if size > limit {
            return Err(Error::TooLarge { size, limit });
        }
        let (address, (offset, size)) = find_eh_frame(elf);
        let eh_frame = (address, elf.contents.read(offset, size, limit)?);
        let left = (limit - size) / 2;
        let read =
            |name| elf.section(name).and_then(|it| Some((it.address, elf.read_section(it, left).ok()?)));
        // Go's own table has all that its `.debug_frame` does.
        let debug_frame = executable
            .go
            .is_none()
            .then(|| read(".debug_frame").or_else(|| read(".zdebug_frame")))
            .flatten()
            .map(|(_, bytes)| bytes);
        let sframe = read(".sframe").unwrap_or((ElfAddress(0), Vec::new()));
        Ok(Self {
            executable,
            architecture,
            eh_frame,
            debug_frame: debug_frame.unwrap_or_default(),
            sframe,
            max_functions: (limit / BYTES_PER_LISTED_FUNCTION) as usize,
            failed_reads,
        })
    }

    /// Whether no read of the file has failed since this was begun.
    pub(crate) fn is_whole(&self) -> bool {
        self.executable.elf.contents.failed_reads() == self.failed_reads
    }

    /// What the rules come from, for people.
    pub fn describe(&self) -> String {
        // The C runtime's stubs give nearly every file a little `.eh_frame`.
        let text = self.executable.elf.section(".text").map_or(0, |text| text.size);
        let is_sparse =
            ((self.eh_frame.1.len() + self.debug_frame.len() + self.sframe.1.len()) as u64) < text / 100;
        let parts = [
            (self.executable.go.is_some(), "Go's .gopclntab"),
            (!self.eh_frame.1.is_empty(), ".eh_frame"),
            (!self.debug_frame.is_empty(), ".debug_frame"),
            (!self.sframe.1.is_empty(), ".sframe"),
            (is_sparse && self.executable.go.is_none(), "following its instructions, or else frame pointers"),
        ];
        parts.into_iter().filter_map(|(is_used, name)| is_used.then_some(name)).collect::<Vec<_>>().join(", ")
    }

    /// Equal for files that have the same table, such as copies of one library in many images.
    pub fn digest(&self) -> [u8; 32] {
        let Executable { id, build_ids, htlhash, .. } = self.executable;
        // Some rules come from the code, which is too large to hash. A build id stands for it.
        let code = build_ids.gnu.clone().or(build_ids.go.clone()).unwrap_or_else(|| id.0.to_string());
        let parts =
            [code.as_bytes(), htlhash.as_bytes(), &self.eh_frame.1, &self.debug_frame, &self.sframe.1];
        // Samples wait for this, and many servers have no instructions for SHA-256.
        let mut digest = blake3::Hasher::new();
        for part in parts {
            digest.update(&part.len().to_le_bytes()).update(part);
        }
        digest.finalize().into()
    }
}

/// Its size is 0 if there is none.
pub(crate) fn find_eh_frame(elf: &Elf) -> (ElfAddress, (FileOffset, u64)) {
    let place = match elf.section(".eh_frame") {
        Some(section) => Some((section.address, (section.offset, section.size))),
        None => address_from_header(elf).and_then(|address| Some((address, elf.locate(address)?))),
    };
    place.unwrap_or((ElfAddress(0), (FileOffset(0), 0)))
}

/// Finds the section in a file that has lost its section headers.
fn address_from_header(elf: &Elf) -> Option<ElfAddress> {
    let segment = elf.segments.iter().find(|segment| segment.kind == PT_GNU_EH_FRAME)?;
    let mut bytes = elf.contents.read_at_most(segment.offset, 32).ok()?;
    // The search table is not read, so its encodings are marked as omitted.
    bytes.get_mut(2..4)?.fill(gimli::DW_EH_PE_omit.0);
    let bases = BaseAddresses::default().set_eh_frame_hdr(segment.address.0);
    let header = EhFrameHdr::new(&bytes, LittleEndian).parse(&bases, 8).ok()?;
    header.eh_frame_ptr().direct().ok().map(ElfAddress)
}
