// The calling thread starts on a job at once, and never waits for a worker to wake up. Each thread begins with a
// contiguous share of the tasks, so that it reads memory in order, and then steals from the ends of the other shares.
#include "threads.h"

#include <atomic>
#include <chrono>
#include <memory>
#include <new>
#include <thread>

#if defined(__linux__)
#include <sched.h>
#endif

namespace sdjax {
namespace {

constexpr i64 kMinTaskCost = 1 << 13;  // a few microseconds
constexpr i64 kTasksPerThread = 8;
// Waking a thread takes as long as a small layer, so a worker waits this long for the next kernel before it leaves.
constexpr std::chrono::microseconds kLinger{150};
constexpr i64 kMostLingers = 8;  // in a row, while only small kernels run

void spin(int& spins) {
  if (++spins % 256 == 0) return std::this_thread::yield();  // there may be more threads than cores
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

#if defined(__linux__)
int current_core() { return sched_getcpu(); }

// Where no core is idle at that moment, Linux wakes a worker on its caller's core, and takes milliseconds to part them.
void leave_core(int core) {
  cpu_set_t allowed;
  if (core < 0 || core != current_core() || sched_getaffinity(0, sizeof allowed, &allowed)) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0) sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
int current_core() { return -1; }
void leave_core(int) {}
#endif

struct alignas(64) Share {
  std::atomic<i64> left, front, back;
};

class Job {
 public:
  Job(i64 count, i64 threads, FunctionRef<i64> task)
      : task_(task), threads_(threads), shares_(new Share[threads]), unfinished_(count) {
    for (i64 i = 0; i < threads; ++i) {
      const i64 begin = count * i / threads, end = count * (i + 1) / threads;
      shares_[i].left.store(end - begin, std::memory_order_relaxed);
      shares_[i].front.store(begin, std::memory_order_relaxed);
      shares_[i].back.store(end, std::memory_order_relaxed);
    }
  }

  void work(i64 own) {
    i64 finished = 0;
    for (i64 i = 0; i < threads_; ++i) {
      Share& share = shares_[(own + i) % threads_];
      for (; share.left-- > 0; ++finished) {
        try {
          task_(i == 0 ? share.front++ : --share.back);
        } catch (const std::bad_alloc&) {
          out_of_memory_ = true;
        }
      }
    }
    unfinished_ -= finished;
  }

  void join() {
    leave_core(callers_core_);
    if (const i64 own = ++workers_; own < threads_) work(own);
  }

  void wait() {
    for (int spins = 0; unfinished_ > 0;) spin(spins);
    if (out_of_memory_) throw std::bad_alloc();
  }

 private:
  FunctionRef<i64> task_;  // dangles once all tasks are finished, when a late worker finds none left
  i64 threads_;
  int callers_core_ = current_core();
  std::unique_ptr<Share[]> shares_;
  std::atomic<i64> unfinished_, workers_{0};
  std::atomic<bool> out_of_memory_{false};
};

// The newest job. One that it displaces is still finished by its own caller.
class Board {
 public:
  std::atomic<i64> workers{0}, posts{0};
  std::atomic<i64> beats{0};  // jobs too small to share, after which larger ones are likely

  void post(std::shared_ptr<Job> job) {
    lock();
    job_.swap(job);
    locked_ = false;
    ++posts;
  }

  std::shared_ptr<Job> read() {
    lock();
    std::shared_ptr<Job> job = job_;
    locked_ = false;
    return job;
  }

 private:
  void lock() {
    for (int spins = 0; locked_.exchange(true);) spin(spins);
  }

  std::atomic<bool> locked_{false};
  std::shared_ptr<Job> job_;
};

Board& board = *new Board;  // never destroyed, as a worker may linger while the process exits

void worker() {
  using Clock = std::chrono::steady_clock;
  for (i64 seen = 0; seen != board.posts;) {
    seen = board.posts;
    board.read()->join();
    for (i64 round = 0, beats = -1; round < kMostLingers && beats != board.beats && seen == board.posts; ++round) {
      beats = board.beats;
      const auto deadline = Clock::now() + kLinger;
      for (int spins = 0; seen == board.posts && Clock::now() < deadline;) spin(spins);
    }
  }
  --board.workers;
}

struct Buffer {
  static constexpr std::align_val_t kAlignment{64};
  void* data = nullptr;
  i64 size = 0;
  ~Buffer() { operator delete(data, kAlignment); }
};

}  // namespace

i64 Pool::tasks_for(i64 cost) const {
  const i64 tasks = min(cost / kMinTaskCost, threads * kTasksPerThread);
  return threads == 1 ? 1 : tasks > threads ? tasks / threads * threads : max(tasks, 1);
}

void Pool::run(i64 count, FunctionRef<i64> task) const {
  const i64 used = min(threads, count);
  if (used <= 1) {
    board.beats.fetch_add(1, std::memory_order_relaxed);
    for (i64 i = 0; i < count; ++i) task(i);
    return;
  }
  const auto job = std::make_shared<Job>(count, used, task);
  board.post(job);
  for (i64 missing = used - 1 - board.workers; missing > 0; --missing) {
    ++board.workers;
    schedule(context, worker);
  }
  job->work(0);
  job->wait();
}

void Pool::run_ranges(i64 count, i64 cost_of_each, FunctionRef<i64, i64> task) const {
  const i64 tasks = min(count, tasks_for(count * cost_of_each));
  run(tasks, [&](i64 i) { task(count * i / tasks, count * (i + 1) / tasks); });
}

void* scratch_bytes(Scratch use, i64 size) {
  thread_local Buffer buffers[static_cast<int>(Scratch::kCount)];
  Buffer& buffer = buffers[static_cast<int>(use)];
  if (size > buffer.size) {
    void* larger = operator new(size, Buffer::kAlignment);
    operator delete(buffer.data, Buffer::kAlignment);
    buffer.data = larger;
    buffer.size = size;
  }
  return buffer.data;
}

}  // namespace sdjax
