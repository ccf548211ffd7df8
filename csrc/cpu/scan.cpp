// Interprets the program of any cell, for each token. The backward pass is just another program.
//
// As in the LSTM, a task owns a group of sequences of similar length, which are the rows of each
// product with a weight. From one product to the next they take turns, so what a sequence computes
// there stays in the nearest cache. The products fetch the rows of the next step's tokens.
//
// No sum is split between tasks, so the bits depend neither on the threads nor on the batch.

#include "pages.h"
#include "scan_operations.h"
#include "threads.h"
#include "walk.h"

namespace iq::IQ_ISA {
namespace {

constexpr int kScratchAreas = 2;

template <class T>
std::vector<T> entries(const IqTensor& table) {
  const T* first = static_cast<const T*>(table.data);
  return {first, first + table.rows};
}

// A job, with its operations looked up and its weights packed.
struct Program {
  const IqScanJob& job;
  const std::vector<IqScanInstruction> instructions = entries<IqScanInstruction>(job.instructions);
  const std::vector<IqScanBuffer> buffers = entries<IqScanBuffer>(job.buffers);
  std::vector<Operation> operations;
  std::vector<std::unique_ptr<Strips>> weights;  // for each buffer
  std::vector<int64_t> state_columns;            // where a sequence's own scratch holds each state
  int64_t weight_count = 0, own_scratch = job.own_scratch;

  explicit Program(const IqScanJob& job) : job(job) {
    for (const auto& instruction : instructions) operations.push_back(operation_of(instruction));
    for (const auto& [tensor, kind] : buffers) {
      auto& packed = weights.emplace_back();
      state_columns.push_back(own_scratch);
      if (kind == IqScanBuffer::kByToken) {
        prefer_huge_pages({tensor});
      } else if (kind == IqScanBuffer::kState) {
        own_scratch += ceil_div(tensor.cols, kLine) * kLine;
      } else if (kind == IqScanBuffer::kWeight) {
        packed = std::make_unique<Strips>(tensor.rows, tensor.cols);
        pack(*packed, tensor, tensor.rows, tensor.cols);
      } else if (kind == IqScanBuffer::kTransposedWeight) {
        packed = std::make_unique<Strips>(tensor.cols, tensor.rows);
        pack_transposed(*packed, tensor, tensor.rows, tensor.cols);
      }
      if (packed) weight_count += tensor.rows * tensor.cols;
    }
  }
};

// One thread's scratch for one program, and its way through a group.
class Worker {
  const Program& program_;
  const int64_t buffer_count_ = kScratchAreas + program_.buffers.size();
  const Matrix own_, shared_{1, program_.job.shared_scratch};
  const Scratch rows_;  // for each member, its current row of each buffer

  float** rows(int member) const { return rows_.as<float*>() + member * buffer_count_; }

  void begin(int member, int64_t sequence) const {
    float** row = rows(member);
    *row++ = own_[member];
    *row++ = shared_.data;
    for (size_t k = 0; k < program_.buffers.size(); ++k) {
      const auto& [tensor, kind] = program_.buffers[k];
      if (kind == IqScanBuffer::kBySequence) row[k] = row_of(tensor, sequence);
      if (kind != IqScanBuffer::kState) continue;
      row[k] = own_[member] + program_.state_columns[k];
      copy(row[k], row_of(tensor, sequence), tensor.cols);
    }
  }

  void end(int member, int64_t sequence) const {
    for (size_t k = 0; k < program_.buffers.size(); ++k) {
      const auto& [tensor, kind] = program_.buffers[k];
      if (kind != IqScanBuffer::kState) continue;
      copy(row_of(tensor, sequence), rows(member)[kScratchAreas + k], tensor.cols);
    }
  }

  void move_to(const Walk& walk, int member, int64_t step, Upcoming& upcoming) const {
    const int64_t row = walk.row(member, step);
    const int64_t next = step + 1 < walk.length(member) ? walk.row(member, step + 1) : -1;
    for (size_t k = 0; k < program_.buffers.size(); ++k) {
      const auto& [tensor, kind] = program_.buffers[k];
      if (kind != IqScanBuffer::kByToken) continue;
      rows(member)[kScratchAreas + k] = row_of(tensor, row);
      if (next >= 0 && program_.weight_count) upcoming.add(row_of(tensor, next), tensor.cols);
    }
  }

  // The members' rows of a place, wherever they lie: as distances from the first, in `index`.
  Rows gathered(const IqScanPlace& place, int members, int64_t* index) const {
    float* const first = row_at(place, rows(0), 0);
    for (int m = 0; m < members; ++m) index[m] = row_at(place, rows(m), 0) - first;
    return {first, 1, index};
  }

  void multiply(const IqScanInstruction& in, int members, Upcoming& upcoming, Order order) const {
    int64_t from[kBlockRows], to[kBlockRows];
    gemm(members, in.cols, in.rows, gathered(in.operands[0], members, from),
         *program_.weights[in.operands[1].buffer - kScratchAreas], gathered(in.target, members, to),
         {}, &upcoming, order);
  }

  void step(int members, Upcoming& upcoming, Order order) const {
    const auto& instructions = program_.instructions;
    const auto& operations = program_.operations;
    for (size_t first = 0, last; first < operations.size(); first = last + 1) {
      last = std::find(operations.begin() + first, operations.end(), nullptr) - operations.begin();
      for (int m = 0; m < members; ++m) {
        for (size_t k = first; k < last; ++k) operations[k](instructions[k], rows(m));
      }
      if (last < operations.size()) multiply(instructions[last], members, upcoming, order);
    }
  }

 public:
  Worker(const Program& program, int group_size)
      : program_(program),
        own_(group_size, program.own_scratch),
        rows_(group_size * buffer_count_ * sizeof(float*)) {}

  void run(const Walk& walk) const {
    const Group& group = walk.group;
    Upcoming upcoming;
    for (int m = 0; m < group.size; ++m) begin(m, group.sequences[m]);
    for (int64_t t = 0; t < walk.steps(); ++t) {
      const int active = walk.active(t);
      for (int m = 0; m < active; ++m) move_to(walk, m, t, upcoming);
      step(active, upcoming, order_at(t));
    }
    for (int m = 0; m < group.size; ++m) end(m, group.sequences[m]);
  }
};

}  // namespace

void scan(const IqScan& call) {
  const Tokens tokens(call.layout, call.rows);
  const int threads = call.context.threads, jobs = call.job_count;
  std::deque<Program> programs;
  for (int k = 0; k < jobs; ++k) programs.emplace_back(call.jobs[k]);
  const Schedule schedule(tokens, {nullptr, programs[0].weight_count, 1}, jobs, threads);
  std::deque<PerThread<Worker>> workers;
  for (const Program& program : programs) {
    workers.emplace_back(threads, program, schedule.group_size);
  }

  parallel_for(threads, schedule.tasks(), [&](int64_t task, int thread) {
    Group group = schedule.group(task, thread);
    const int job = group.direction;
    group.direction = call.jobs[job].reverse;
    workers[job][thread].run({tokens, group});
  });
}

}  // namespace iq::IQ_ISA
