//! Finding buffers by address.

use devheap::Heap;
use devheap::host::PrivateDevice;
use devheap::internal::{BufferTable, UseError};

#[test]
fn an_interior_address_names_its_buffer_only_while_that_lives() {
    let heap = Heap::builder(PrivateDevice::new()).build().unwrap();
    let (stream, table) = (heap.stream().unwrap(), BufferTable::default());
    let is_unknown = |address| matches!(table.record_use(address, &stream), Err(UseError::Unknown(_)));
    // The first round builds the ordered index, and the second needs it kept up.
    for len in [1000, 5 << 20] {
        let start = table.insert(stream.alloc(len).unwrap());
        assert_eq!(
            [start, start + len - 1, start + len, start - 1].map(is_unknown),
            [false, false, true, true]
        );
        assert!(table.remove(start + 1).is_none());
        assert_eq!((table.len_of(start), table.remove(start).map(|it| it.len())), (Some(len), Some(len)));
        assert!(table.remove(start).is_none() && is_unknown(start + 1));
    }
    assert_eq!(heap.stats().live_bytes, 0);
}

#[test]
fn interior_addresses_are_found_however_rarely_they_are_asked_for() {
    let heap = Heap::builder(PrivateDevice::new()).build().unwrap();
    let (stream, table) = (heap.stream().unwrap(), BufferTable::default());
    for changes_between in 0..100 {
        let kept = table.insert(stream.alloc(100).unwrap());
        let freed: Vec<_> = (0..changes_between).map(|_| table.insert(stream.alloc(100).unwrap())).collect();
        freed.iter().for_each(|&start| drop(table.remove(start)));
        assert!(table.record_use(kept + 99, &stream).is_ok());
        assert!(freed.iter().all(|start| table.record_use(start + 1, &stream).is_err()));
    }
}
