//! The pipeline of `saxpy.comp`. This is plain Vulkan.

use std::io::Cursor;

use devheap::vulkan::BufferSlice;
use devheap::vulkan::ash::{self, vk};

const COMPUTE: vk::ShaderStageFlags = vk::ShaderStageFlags::COMPUTE;
const STORAGE: vk::DescriptorType = vk::DescriptorType::STORAGE_BUFFER;

pub struct Saxpy<'a> {
    device: &'a ash::Device,
    set_layout: vk::DescriptorSetLayout,
    layout: vk::PipelineLayout,
    pipeline: vk::Pipeline,
    pool: vk::DescriptorPool,
    set: vk::DescriptorSet,
}

impl<'a> Saxpy<'a> {
    pub fn new(device: &'a ash::Device) -> super::Result<Self> {
        let code = ash::util::read_spv(&mut Cursor::new(include_bytes!("saxpy.spv")))?;
        let bindings = [vk::DescriptorSetLayoutBinding::default()
            .descriptor_type(STORAGE)
            .descriptor_count(1)
            .stage_flags(COMPUTE)];
        let arguments = [vk::PushConstantRange::default().stage_flags(COMPUTE).size(16)];
        let sizes = [vk::DescriptorPoolSize { ty: STORAGE, descriptor_count: 1 }];
        // SAFETY: the infos are valid, and the layouts are the shader's.
        unsafe {
            let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
            let set_layouts = [device.create_descriptor_set_layout(&info, None)?];
            let info = vk::PipelineLayoutCreateInfo::default()
                .set_layouts(&set_layouts)
                .push_constant_ranges(&arguments);
            let layout = device.create_pipeline_layout(&info, None)?;

            let module =
                device.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&code), None)?;
            let stage =
                vk::PipelineShaderStageCreateInfo::default().stage(COMPUTE).module(module).name(c"main");
            let info = vk::ComputePipelineCreateInfo::default().stage(stage).layout(layout);
            let pipelines = device.create_compute_pipelines(vk::PipelineCache::null(), &[info], None);
            device.destroy_shader_module(module, None);
            let pipeline = pipelines.map_err(|(_, code)| code)?[0];

            let info = vk::DescriptorPoolCreateInfo::default().max_sets(1).pool_sizes(&sizes);
            let pool = device.create_descriptor_pool(&info, None)?;
            let info =
                vk::DescriptorSetAllocateInfo::default().descriptor_pool(pool).set_layouts(&set_layouts);
            let set = device.allocate_descriptor_sets(&info)?[0];
            Ok(Self { device, set_layout: set_layouts[0], layout, pipeline, pool, set })
        }
    }

    /// Records `y = a * x + y`.
    ///
    /// # Safety
    ///
    /// `commands` is recording, and the slices have one size. Until the commands have ended, `self` is neither
    /// dropped nor recorded again.
    pub unsafe fn record(&self, commands: vk::CommandBuffer, a: f32, x: BufferSlice, y: BufferSlice) {
        let (count, address) = ((x.size / 4) as u32, y.address.expect("bufferDeviceAddress is enabled"));
        let arguments = [&address.to_ne_bytes()[..], &a.to_ne_bytes(), &count.to_ne_bytes()].concat();
        let buffers = [x.into()];
        let write = vk::WriteDescriptorSet::default()
            .dst_set(self.set)
            .descriptor_type(STORAGE)
            .buffer_info(&buffers);
        let (device, bind_point) = (self.device, vk::PipelineBindPoint::COMPUTE);
        // SAFETY: the caller's promise.
        unsafe {
            device.update_descriptor_sets(&[write], &[]);
            device.cmd_bind_pipeline(commands, bind_point, self.pipeline);
            device.cmd_bind_descriptor_sets(commands, bind_point, self.layout, 0, &[self.set], &[]);
            device.cmd_push_constants(commands, self.layout, COMPUTE, 0, &arguments);
            device.cmd_dispatch(commands, count.div_ceil(64), 1, 1);
        }
    }
}

impl Drop for Saxpy<'_> {
    fn drop(&mut self) {
        // SAFETY: whoever recorded it has waited for the commands.
        unsafe {
            self.device.destroy_descriptor_pool(self.pool, None);
            self.device.destroy_pipeline(self.pipeline, None);
            self.device.destroy_pipeline_layout(self.layout, None);
            self.device.destroy_descriptor_set_layout(self.set_layout, None);
        }
    }
}
