use std::os::fd::IntoRawFd;

use devheap::AllocOptions;
use devheap::backend::{BackendError, DeviceBackend, Export, Priority};
use devheap::vulkan::VulkanBufferExt;
use devheap::vulkan::ash::vk;

use crate::rig::{MIB, Rig, Setup, sparse};

#[test]
fn another_device_imports_an_exported_segment_and_sees_its_bytes() {
    let [owner, importer] = [(); 2].map(|()| Rig::new(Setup { exports: true, ..Setup::default() }, sparse()));
    unsafe {
        let (segment, ordinary) =
            (owner.allocate_exportable(MIB).unwrap(), owner.allocate_segment(MIB).unwrap());
        let stream = owner.create_stream(Priority::Normal).unwrap();
        owner.fill(stream, segment.span(0, MIB), 7).unwrap();
        owner.synchronize(stream).unwrap();
        assert!(owner.import_info(ordinary.span(0, MIB)).is_err());

        let Ok(Export::Fd(descriptor)) = owner.export(segment) else { panic!("no descriptor") };
        let needs = owner.import_info(segment.span(0, MIB)).unwrap();
        let mut import = vk::ImportMemoryFdInfoKHR::default()
            .handle_type(vk::ExternalMemoryHandleTypeFlags::OPAQUE_FD)
            .fd(descriptor.into_raw_fd());
        let info = vk::MemoryAllocateInfo::default()
            .allocation_size(needs.allocation_size)
            .memory_type_index(needs.memory_type_index)
            .push_next(&mut import);
        let device = &importer.gpu.device;
        let memory = device.allocate_memory(&info, None).unwrap();
        // All of a software driver's memory is host-visible.
        let start = device.map_memory(memory, 0, MIB, vk::MemoryMapFlags::empty()).unwrap();
        assert!(std::slice::from_raw_parts(start.cast::<u8>(), MIB as usize).iter().all(|&byte| byte == 7));
        device.free_memory(memory, None);
    }
}

#[test]
fn a_device_without_the_extension_refuses_exports_by_name() {
    let refusal = unsafe { Rig::segments().allocate_exportable(MIB) };
    assert_eq!(refusal, Err(BackendError::Unsupported("exporting memory")));
}

#[test]
fn only_an_exportable_buffer_says_how_to_import_it() {
    let rig = Rig::new(Setup { exports: true, ..Setup::default() }, sparse());
    let stream = rig.heap().stream().unwrap();
    let buffer = stream.alloc_with(MIB, &AllocOptions::new().exportable(true)).unwrap();
    assert!(buffer.vulkan_import_info().unwrap().allocation_size >= MIB);
    for len in [0, MIB] {
        assert!(stream.alloc(len).unwrap().vulkan_import_info().is_err());
    }
}
