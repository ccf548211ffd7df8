// One kernel for copies, casts, weight packing and the clearing of padding.
//
// Each job gets a run of blocks. A thread owns an element of a copy or a pack, and a
// warp owns a row. Dtypes are read at run time, since these jobs wait for memory alone.
#include "chores.cuh"

#include <algorithm>

#include "resident.cuh"

namespace iq {
namespace {

constexpr int kChoreThreads = 256;
constexpr int64_t kMaxBlocksPerJob = 2048;

// A job's threads, of which this is number `index`.
struct Crew {
  int index, size;
};

IQ_DEVICE void perform(const Copy& copy, Crew crew) {
  const int64_t rows = copy.target.rows, columns = copy.target.cols;
  for (int64_t i = crew.index; i < rows * columns; i += crew.size) {
    const int64_t row = i / columns, column = i % columns;
    float sum = 0.0f;
#pragma unroll 1
    for (int64_t k = 0; k < copy.terms; ++k) sum += read(copy.source, k * rows + row, column);
    write(copy.target, row, column, sum);
  }
}

// The weight that takes the vector's element at `position` to a thread's output `a`.
IQ_DEVICE float weight(const Pack& pack, int thread, int a, int position) {
  const int hidden = pack.source.cols;
  const int output = pack.form == Pack::kUnitsToGates ? unit_of(thread) : unit_of(thread) ^ (2 * a);
  const int input = pack.form == Pack::kGatesToUnits ? position / kGates : position;
  if (output >= hidden || input >= hidden) return 0.0f;
  int row = output, column = input;
  if (pack.form == Pack::kUnitsToGates) row += (gate_of(thread) ^ a) * hidden;
  if (pack.form == Pack::kUnitsToUnitsTransposed) row = input, column = output;
  if (pack.form == Pack::kGatesToUnits) row = position % kGates * hidden + input, column = output;
  return read(pack.source, row, column);
}

IQ_DEVICE void perform(const Pack& pack, Crew crew) {
  for (int i = crew.index; i < pack.threads * pack.slice * 4; i += crew.size) {
    const int lane = i / 4 % kWarp, line = i / 4 / kWarp;
    const int thread = line / pack.slice * kWarp + lane;
    const int part = part_of(thread, pack.ways);
    const int position = position_of(pack.ways, pack.slice, part, line % pack.slice);
    reinterpret_cast<float*>(pack.target)[i] = weight(pack, thread, i % 4, position);
  }
}

template <class Bits>
IQ_DEVICE void clear_row(const IqTensor& tensor, int64_t row) {
  Bits* const target = row_of<Bits>(tensor, row);
#pragma unroll 1
  for (int64_t i = lane_index(); i < tensor.cols; i += kWarp) target[i] = 0;
}

template <class Bits>
IQ_DEVICE void tidy_row(const Rows& job, int64_t row, bool is_real) {
  if (!is_real) {
    clear_row<Bits>(job.cleared, row);
    clear_row<Bits>(job.operands, row);
  } else if (job.operands.data) {
    const Bits* const source = row_of<Bits>(job.x, row);
    Bits* const target = row_of<Bits>(job.operands, row);
    constexpr int kInFlight = 8;
    for (int64_t i = lane_index(); i < job.x.cols; i += kInFlight * kWarp) {
      Bits loaded[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        loaded[k] = i + k * kWarp < job.x.cols ? source[i + k * kWarp] : 0;
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (i + k * kWarp < job.x.cols) target[i + k * kWarp] = loaded[k];
      }
    }
    if (job.ones >= 0 && lane_index() == 0) write(job.operands, row, job.ones, 1.0f);
  }
}

// A ragged sequence's padding can reach past `steps`, even when that is zero.
IQ_INLINE int64_t warps_per_sequence(const IqLayout& layout) { return layout.steps / 2 + 1; }

IQ_DEVICE void perform(const Rows& job, Crew crew) {
  const int64_t warps = warps_per_sequence(job.layout);
  for (int64_t i = crew.index / kWarp; i < job.layout.batch * warps; i += crew.size / kWarp) {
    const Sequence sequence(job.layout, i / warps);
    for (int64_t t = i % warps; t < sequence.extent; t += warps) {
      if (job.cleared.dtype == IQ_FLOAT32) {
        tidy_row<uint32_t>(job, sequence.row(t), t < sequence.length);
      } else {
        tidy_row<uint16_t>(job, sequence.row(t), t < sequence.length);
      }
    }
  }
}

// Performs the job that has this block, if any, and counts the block down past these jobs.
template <class Job, int kCapacity>
IQ_DEVICE void perform_own(const Jobs<Job, kCapacity>& list, int& block) {
#pragma unroll 1
  for (int i = 0; i < list.count && block >= 0; block -= list.blocks[i++]) {
    if (block >= list.blocks[i]) continue;
    const int index = block * kChoreThreads + threadIdx.x;
    perform(list.jobs[i], Crew{index, list.blocks[i] * kChoreThreads});
  }
}

__global__ void __launch_bounds__(kChoreThreads) chores_kernel(const __grid_constant__ Chores all) {
  int block = blockIdx.x;
  perform_own(all.copies, block);
  perform_own(all.packs, block);
  perform_own(all.rows, block);
}

// Returns the job's blocks.
template <class Job, int kCapacity>
int append(Jobs<Job, kCapacity>& list, const Job& job, int64_t threads) {
  list.jobs[list.count] = job;
  return list.blocks[list.count++] = std::min(ceil_div(threads, kChoreThreads), kMaxBlocksPerJob);
}

}  // namespace

void Chores::add(const Copy& copy) {
  blocks += append(copies, copy, copy.target.rows * copy.target.cols);
}

void Chores::add(const Pack& pack) { blocks += append(packs, pack, pack.threads * pack.slice * 4); }

void Chores::add(const Rows& job) {
  const IqLayout& layout = job.layout;
  const bool has_padding = !layout.step_offsets.data && (layout.lengths.data || layout.starts.data);
  if (!job.cleared.data || !(has_padding || job.operands.data)) return;
  blocks += append(rows, job, layout.batch * warps_per_sequence(layout) * kWarp);
}

Failure Chores::run(const IqContext& context) const {
  return launch(context, chores_kernel, blocks, kChoreThreads, 0, *this);
}

}  // namespace iq
