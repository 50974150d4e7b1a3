//! The memory that packets are sent from and received into.

use std::mem;
use std::ptr::NonNull;

use super::calls::{Access, Buffer, Domain};
use super::registry::Registry;
use crate::error::Result;
use crate::memory::{Batch, PacketBuffer, Region};
use crate::nic::{Arrival, INLINE_AT, Packet};

/// How many emptied vectors are kept for the engine to fill again.
const SPARE_VECTORS: usize = 16;

/// Equal buffers in one registered allocation.
pub(super) struct Slab {
    region: Option<Region>,
    memory: NonNull<[u8]>,
    each: usize,
}

// SAFETY: the slab owns its memory, like the box that it came from.
unsafe impl Send for Slab {}

impl Slab {
    fn new<D: Domain>(count: usize, each: usize, registry: &Registry<D>) -> Result<Self> {
        let memory = NonNull::from(Box::leak(vec![0; count * each].into_boxed_slice()));
        let mut slab = Self { region: None, memory, each };
        // SAFETY: the memory is writable, and `drop` closes the region first.
        slab.region = Some(unsafe { registry.register(memory, Access::Messages) }?);
        Ok(slab)
    }

    /// The first `len` bytes of a buffer.
    fn buffer(&self, index: usize, len: usize) -> Buffer {
        assert!(len <= self.each && (index + 1) * self.each <= self.memory.len());
        // SAFETY: the offset was just checked.
        let start = unsafe { self.memory.cast::<u8>().add(index * self.each) };
        let descriptor = self.region.as_ref().map_or(0, |region| region.descriptor);
        Buffer { memory: NonNull::slice_from_raw_parts(start, len), descriptor }
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        self.region = None;
        // SAFETY: the pointer came from a box, and the NIC leaks a slab that is still in use.
        drop(unsafe { Box::from_raw(self.memory.as_ptr()) });
    }
}

pub(super) enum ReceiveBuffers {
    /// The provider receives into any memory, so a result can keep its packet's.
    Lending(Vec<PacketBuffer>),
    /// It receives only into registered memory.
    Fixed(Slab),
}

impl ReceiveBuffers {
    /// Room for `count` packets of up to `each` bytes.
    pub fn new<D: Domain>(count: usize, each: usize, with: Option<&Registry<D>>) -> Result<Self> {
        Ok(match with {
            None => Self::Lending(
                (0..count).map(|_| PacketBuffer::new(each, INLINE_AT)).collect::<Result<_>>()?,
            ),
            Some(registry) => Self::Fixed(Slab::new(count, each, registry)?),
        })
    }

    /// The memory to post a receive with.
    pub fn vacate(&mut self, index: usize) -> Result<Buffer> {
        Ok(match self {
            Self::Lending(buffers) => Buffer { memory: buffers[index].vacate()?, descriptor: 0 },
            Self::Fixed(slab) => slab.buffer(index, slab.each),
        })
    }

    /// # Safety
    /// The receive at `index` has completed, with `len` bytes.
    pub unsafe fn received(&mut self, index: usize, len: usize) -> Arrival<'_> {
        // SAFETY: the provider has written that many, and is done until the next `vacate`.
        let (bytes, lent) = unsafe {
            match self {
                Self::Lending(buffers) => {
                    let packet = buffers[index].received(len);
                    (&packet[..], Some(packet))
                }
                Self::Fixed(slab) => (slab.buffer(index, len).memory.as_ref(), None),
            }
        };
        Arrival { bytes, lent, shared: None }
    }
}

/// Where the bytes of a send stay until it completes.
pub(super) enum Outgoing {
    Vector { bytes: Vec<u8>, _tail: Option<Box<Batch>> },
    Slot(usize),
}

pub(super) enum SendBuffers {
    /// The provider sends from any memory, so we take the packet's own vector.
    Swapping { spare: Vec<Vec<u8>> },
    /// It sends only from registered memory.
    Copying { slab: Slab, free: Vec<usize> },
}

impl SendBuffers {
    /// Room for `count` sends of up to `each` bytes.
    pub fn new<D: Domain>(count: usize, each: usize, with: Option<&Registry<D>>) -> Result<Self> {
        Ok(match with {
            None => Self::Swapping { spare: Vec::with_capacity(SPARE_VECTORS) },
            Some(registry) => Self::Copying {
                slab: Slab::new(count, each, registry)?,
                free: (0..count).collect(),
            },
        })
    }

    /// Calls `post` with a buffer that holds the packet up to its tail, and with the tail. It keeps
    /// both if that succeeds. Otherwise the packet is unchanged.
    pub fn send<E>(
        &mut self,
        Packet { bytes, tail, .. }: &mut Packet,
        post: impl FnOnce(Buffer, Option<&[u8]>) -> Result<(), E>,
    ) -> Result<Outgoing, E> {
        match self {
            Self::Swapping { spare } => {
                post(
                    Buffer { memory: NonNull::from(&bytes[..]), descriptor: 0 },
                    tail.as_ref().map(|tail| &tail[..]),
                )?;
                let bytes = mem::replace(bytes, spare.pop().unwrap_or_default());
                Ok(Outgoing::Vector { bytes, _tail: tail.take() })
            }
            Self::Copying { slab, free } => {
                assert!(tail.is_none(), "nothing is lent where packets must be registered");
                let index = *free.last().expect("there is a slot for every send in the budget");
                let mut buffer = slab.buffer(index, bytes.len());
                // SAFETY: the slot is free, so the provider is not using it.
                unsafe { buffer.memory.as_mut() }.copy_from_slice(bytes);
                post(buffer, None)?;
                free.pop();
                Ok(Outgoing::Slot(index))
            }
        }
    }

    /// Takes back the buffer of a send that has completed.
    pub fn recycle(&mut self, outgoing: Outgoing) {
        match (self, outgoing) {
            (Self::Swapping { spare }, Outgoing::Vector { mut bytes, .. })
                if spare.len() < SPARE_VECTORS =>
            {
                bytes.clear();
                spare.push(bytes);
            }
            (Self::Copying { free, .. }, Outgoing::Slot(index)) => free.push(index),
            _ => {}
        }
    }
}
