// y = a * x + y. After a change, run:
//   glslang --target-env vulkan1.2 -g0 saxpy.comp -o saxpy.spv
#version 460
#extension GL_EXT_buffer_reference : require

layout(local_size_x = 64) in;

// A shader can reach a buffer in two ways: x comes through a descriptor, and y by its address.
layout(binding = 0) readonly buffer X { float x[]; };
layout(buffer_reference, buffer_reference_align = 4) buffer Floats { float at[]; };
layout(push_constant) uniform Arguments { Floats y; float a; uint count; };

void main() {
    uint i = gl_GlobalInvocationID.x;
    if (i < count) {
        y.at[i] += a * x[i];
    }
}
