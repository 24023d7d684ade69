// Blocks run one at a time, so one that lacks the others' parts leaves its own and starts again
// later. That is right as long as a kernel stores nothing before its last exchange.
#include <map>
#include <tuple>

#include "launch.h"

namespace mirgen_emulator {
namespace {

// By block, and by the place of the exchange in shared memory.
std::map<std::tuple<unsigned, unsigned>, unsigned long long> sent;

}  // namespace

void forget_parts() { sent.clear(); }

Size known_parts() { return sent.size(); }

void gather_from_cluster(unsigned blocks, unsigned long long part, unsigned long long* parts) {
  check_multiple("a grid of clusters", position.grid_size.x, blocks);
  const unsigned own = position.block.x, place = shared_offset(parts);
  if (sent.try_emplace({own, place}, part).first->second != part) {
    fail("gives its cluster another part than the rest of its block does");
  }
  for (unsigned block = 0; block < blocks; ++block) {
    const auto found = sent.find({own / blocks * blocks + block, place});
    if (found == sent.end()) postpone_block();
    parts[block] = found->second;
  }
}

}  // namespace mirgen_emulator
