// Checks every access that a kernel makes. Kernels are built with the compiler's sanitizers but
// without their libraries, so the calls that the compiler inserts arrive here.
#include <link.h>
#include <string.h>

#include "launch.h"

// The ELF ABI's way to a library's thread_local variables, which it allocates on first use.
struct TlsIndex { unsigned long library, offset; };
extern "C" void* __tls_get_addr(TlsIndex*);

namespace mirgen_emulator {
namespace {

constexpr int MAX_SEGMENTS = 16;
constexpr unsigned RESERVED_SHARED_BYTES = 1024;
constexpr Size MAX_ACCESSES_WITHOUT_WAITING = Size(1) << 28;

// Far larger than any GPU's, so that an overrun still lands in it and can be called by its name.
alignas(1024) unsigned char dynamic_shared_bytes[1 << 20];

const Launch* launch;
Region stack, static_shared, dynamic_shared;
Region segments[MAX_SEGMENTS];  // the kernel's constants and __device__ variables
int segment_count;
Size access_count;

Region region_at(const void* begin, Size size, bool writable) {
  return {uintptr_t(begin), uintptr_t(begin) + size, writable};
}

// Keeps the segments of each loaded library in turn, and stops at the kernel's.
int read_segments(dl_phdr_info* library, size_t, void*) {
  bool has_entry = false;
  Size shared_bytes = 0;
  segment_count = 0;
  for (int i = 0; i < library->dlpi_phnum && segment_count < MAX_SEGMENTS; ++i) {
    const auto& header = library->dlpi_phdr[i];
    if (header.p_type == PT_TLS) {  // __shared__ is spelled thread_local
      shared_bytes = header.p_memsz;
    } else if (header.p_type == PT_LOAD) {
      uintptr_t begin = library->dlpi_addr + header.p_vaddr;
      Region segment{begin, begin + header.p_memsz, (header.p_flags & PF_W) != 0};
      has_entry |= segment.holds(uintptr_t(launch->entry), 1);
      segments[segment_count++] = segment;
    }
  }
  if (!has_entry) return 0;
  TlsIndex start{library->dlpi_tls_modid, 0};
  static_shared = shared_bytes ? region_at(__tls_get_addr(&start), shared_bytes, true) : Region{};
  return 1;
}

Size distance(const Region& region, uintptr_t address) {
  if (address < region.begin) return region.begin - address;
  return address < region.end ? 0 : address - region.end + 1;
}

[[noreturn]] void refuse(uintptr_t address, Size size, bool write) {
  const char* verb = write ? "writes" : "reads";
  if (address - dynamic_shared.begin < sizeof dynamic_shared_bytes) {
    fail("%s %zu bytes at offset %zu of dynamic shared memory, which has %zu bytes", verb, size,
         address - dynamic_shared.begin, launch->shared_bytes);
  }
  if (!launch->array_count) fail("%s %zu bytes at %#zx, outside every array", verb, size, address);

  const Region* nearest = launch->arrays;
  for (const Region* array = nearest; array < launch->arrays + launch->array_count; ++array) {
    if (distance(*array, address) < distance(*nearest, address)) nearest = array;
  }
  intptr_t index = nearest - launch->arrays, offset = address - nearest->begin;
  if (nearest->holds(address, size)) {
    fail("writes %zu bytes at offset %zd of array %zd, which is read-only", size, offset, index);
  }
  fail("%s %zu bytes outside every array, at offset %zd of array %zd, which has %zu bytes", verb,
       size, offset, index, nearest->end - nearest->begin);
}

inline bool allows(const Region* regions, Size count, uintptr_t address, Size size, bool write) {
  for (const Region* region = regions; region < regions + count; ++region) {
    if (region->holds(address, size) && (region->writable || !write)) return true;
  }
  return false;
}

inline bool allows_array(uintptr_t address, Size size, bool write) {
  for (Size i = 0; i < launch->array_count; ++i) {
    if (!allows(launch->arrays + i, 1, address, size, write)) continue;
    launch->touched_early[i] |= !has_waited();
    return true;
  }
  return false;
}

inline void check(const void* pointer, Size size, bool write) {
  if (++access_count > MAX_ACCESSES_WITHOUT_WAITING) {
    fail("seems to loop forever (emulated threads take turns only at barriers and shuffles)");
  }
  uintptr_t address = uintptr_t(pointer);
  bool allowed = stack.holds(address, size) || static_shared.holds(address, size) ||
                 dynamic_shared.holds(address, size) || allows_array(address, size, write) ||
                 allows(segments, segment_count, address, size, write) ||
                 region_at(&position, sizeof position, false).holds(address, size);
  if (!allowed && size) refuse(address, size, write);
}

// As on a GPU, dynamic shared memory follows the static, at the alignment it declares.
unsigned dynamic_shared_offset() {
  return RESERVED_SHARED_BYTES + (static_shared.end - static_shared.begin + 1023) / 1024 * 1024;
}

void poison(const Region& region) {
  Size size = region.end - region.begin;
  if (size) memset(reinterpret_cast<void*>(region.begin), POISON, size);
}

// The start of the records that -fsanitize=alignment and -fsanitize=bounds pass.
struct Site {
  const char* file;
  unsigned line, column;
  const void* type;
  unsigned char log2_alignment;  // -fsanitize=alignment only
};

}  // namespace

void map_memory(const Launch& request) {
  launch = &request;
  dynamic_shared = region_at(dynamic_shared_bytes, request.shared_bytes, true);
  dl_iterate_phdr(read_segments, nullptr);
}

void poison_shared_memory() {
  poison(static_shared);
  poison(dynamic_shared);
}

void enter_thread(Region thread_stack) {
  stack = thread_stack;
  access_count = 0;
}

unsigned char* dynamic_shared_memory() { return dynamic_shared_bytes; }

void check_access(const void* pointer, Size size, bool write) { check(pointer, size, write); }

void check_multiple(const char* what, uintptr_t value, unsigned factor) {
  if (value % factor) fail("%s is %#zx, which is not a multiple of %u", what, value, factor);
}

unsigned shared_offset(const void* pointer) {
  uintptr_t address = uintptr_t(pointer);
  if (address - dynamic_shared.begin < sizeof dynamic_shared_bytes) {
    return dynamic_shared_offset() + (address - dynamic_shared.begin);
  }
  if (!static_shared.holds(address, 1)) fail("takes %#zx for an address in shared memory", address);
  return RESERVED_SHARED_BYTES + (address - static_shared.begin);
}

unsigned char* shared_pointer(unsigned offset, Size size) {
  bool is_dynamic = offset >= dynamic_shared_offset();
  const Region& region = is_dynamic ? dynamic_shared : static_shared;
  uintptr_t address =
      region.begin + offset - (is_dynamic ? dynamic_shared_offset() : RESERVED_SHARED_BYTES);
  if (!region.holds(address, size)) {
    fail("uses %zu bytes at shared address %#x, outside shared memory", size, offset);
  }
  return reinterpret_cast<unsigned char*>(address);
}

#pragma GCC visibility push(default)
extern "C" {

#define CHECK_ACCESSES_OF(size)                                                             \
  void __asan_load##size##_noabort(const void* address) { check(address, size, false); }    \
  void __asan_store##size##_noabort(const void* address) { check(address, size, true); }
CHECK_ACCESSES_OF(1)
CHECK_ACCESSES_OF(2)
CHECK_ACCESSES_OF(4)
CHECK_ACCESSES_OF(8)
CHECK_ACCESSES_OF(16)
void __asan_loadN_noabort(const void* address, Size size) { check(address, size, false); }
void __asan_storeN_noabort(const void* address, Size size) { check(address, size, true); }
void __asan_handle_no_return() {}

// The sanitizer leaves these to its library, so the linker's --wrap sends them here.
void* __wrap_memmove(void* to, const void* from, Size size) {
  check(from, size, false);
  check(to, size, true);
  return memmove(to, from, size);
}
void* __wrap_memcpy(void* to, const void* from, Size size) {
  return __wrap_memmove(to, from, size);
}
void* __wrap_memset(void* to, int byte, Size size) {
  check(to, size, true);
  return memset(to, byte, size);
}

// Alignment has a sanitizer of its own, which sees a vector before the optimizer splits it.
void __ubsan_handle_type_mismatch_v1_abort(const Site* site, uintptr_t address) {
  fail("misaligned access at %s:%u: address %#zx is not a multiple of %d", site->file, site->line,
       address, 1 << site->log2_alignment);
}

void __ubsan_handle_out_of_bounds_abort(const Site* site, uintptr_t index) {
  fail("index %d is outside its array at %s:%u", int(index), site->file, site->line);
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace mirgen_emulator
