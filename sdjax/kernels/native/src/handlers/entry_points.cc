// What the library exports: one function for XLA, and a few for ctypes.
#include <sys/mman.h>

#include "call.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace sdjax {
namespace {

// XLA allocates a program's buffers anew for each run, and the system maps large ones in page by page, which takes
// longer than most kernels. So this asks for huge pages, as NumPy does.
void prefer_huge_pages([[maybe_unused]] ffi::AnyBuffer buffer) {
#if defined(MADV_HUGEPAGE)
  constexpr i64 kPage = 2 << 20;
  const i64 start = reinterpret_cast<std::intptr_t>(buffer.untyped_data());
  const i64 size = buffer.size_bytes(), begin = start / kPage * kPage;  // its neighbours share its outer pages
  if (size >= kPage) madvise(reinterpret_cast<void*>(begin), round_up(start + size, kPage) - begin, MADV_HUGEPAGE);
#endif
}

ffi::Error dispatch(ffi::ThreadPool threads, ffi::RemainingArgs operands, ffi::Result<ffi::AnyBuffer> result,
                    ffi::RemainingRets more_results, ffi::Dictionary attributes) {
  const auto schedule = [](void* pool, void (*function)()) {
    static_cast<ffi::ThreadPool*>(pool)->Schedule([function] { function(); });
  };
  Call call{{max(1, threads.num_threads()), schedule, &threads}, operands, *result, more_results, attributes};
  prefer_huge_pages(*result);
  std::string_view name;
  try {
    name = call.attribute<std::string_view>("kernel");
    call.given = call.attribute<i64>("given");
    if (attributes.contains("bundled")) call.bundled = call.attribute<i64>("bundled");
    // Tests cut the work as a machine with more or fewer cores would.
    if (attributes.contains("threads")) call.pool.threads = clamp(call.attribute<i64>("threads"), 1, 256);
    if (name == "reserve") return ffi::Error::Success();  // its results are memory that nobody reads
    for (const Handlers& family : {kProductHandlers, kImageHandlers, kQuantizedHandlers, kTreeHandlers}) {
      for (const Handler& handler : family) {
        if (name == handler.kernel) return handler.run(call), ffi::Error::Success();
      }
    }
    throw std::invalid_argument("there is no such kernel");
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument("sdjax's native " + std::string(name) + ": " + error.what());
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "sdjax's native " + std::string(name) + " ran out of memory");
  }
}

}  // namespace

EXPORT XLA_FFI_Error* sdjax_call(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::Bind()
                             .Ctx<ffi::ThreadPool>()
                             .RemainingArgs()
                             .Ret<ffi::AnyBuffer>()
                             .RemainingRets()
                             .Attrs()
                             .To(dispatch)
                             .release();
  return handler->Call(frame);
}

// Packs a NumPy array of [taps, depth, groups * columns], so that loading a model compiles nothing for its weights.
EXPORT bool sdjax_pack(const float* weights, const i64* sizes, const i64* strides, bool winograd, float* out,
                       i64 out_size) {
  try {
    const WeightShape shape{sizes[0], sizes[1], sizes[2], sizes[3]};
    if (winograd && shape.taps != 9) return false;
    if (out_size != packed_size({winograd ? kWinogradTaps : shape.taps, shape.depth, shape.groups, shape.columns}))
      return false;
    pack(shape, {weights, strides[1], strides[2]}, strides[0], winograd, out);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

// The same for bytes of [depth, groups * columns], with a zero point for each column. packing.py checks the sizes.
EXPORT void sdjax_pack_codes(const u8* codes, const u8* zeros, bool is_signed, const i64* sizes, u32* out) {
  pack_codes({codes, zeros, 0, u8(is_signed ? 128 : 0)}, {1, sizes[0], sizes[1], sizes[2]}, out);
}

// These two run on NumPy arrays, whose sizes depend on data, so that nothing is compiled. on_host.py checks the sizes.
EXPORT bool sdjax_roi_align(const i64* n, float scale, bool aligned, const float* images, const float* boxes,
                            const std::int32_t* owners, float* out) {
  try {
    roi_align({}, {n[0], n[1], n[2], n[3], n[4], n[5], n[6], n[7], scale, aligned, images, boxes, owners, out});
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

EXPORT i64 sdjax_suppress(i64 count, i64 limit, const float* corners, float threshold, bool strict, i64* positions) {
  try {
    return suppress({count, limit, corners, threshold, strict, positions});
  } catch (const std::bad_alloc&) {
    return -1;
  }
}

EXPORT i64 sdjax_vector_size() { return kVectorSize; }

// The version of XLA's FFI whose headers this was built with.
EXPORT int sdjax_ffi_major() { return XLA_FFI_API_MAJOR; }
EXPORT int sdjax_ffi_minor() { return XLA_FFI_API_MINOR; }

// Whether this CPU can run the build of that name. Only the portable build is safe to ask.
EXPORT bool sdjax_supports(const char* instruction_set) {
  const std::string_view name = instruction_set;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (name == "avx2") return avx2;
  if (name == "avx512") {
    return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  }
#endif
  return name == "portable";
}

}  // namespace sdjax
