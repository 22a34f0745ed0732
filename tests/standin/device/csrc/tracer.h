// Hands runtime calls and kernels to Kineto, in the form in which CUPTI does.
#pragma once

#include <libkineto.h>
#include <output_base.h>

#include <atomic>
#include <mutex>
#include <optional>
#include <utility>

#include "settings.h"

namespace standin {

using libkineto::ActivityType;

// A kernel or a copy.
struct Work {
  ActivityType type;
  std::string name;
  int64_t start, end;
  int device, stream;
};

struct RuntimeCall {
  std::string name;
  int64_t start, end;
  std::optional<Work> work;
  int32_t thread = libkineto::systemThreadId();
  uint64_t torch_event = 0;  // The innermost operator that was open on that thread.
};

struct Tracer {
  std::mutex mutex;
  std::vector<RuntimeCall> calls;
  std::atomic<bool> is_on{false}, has_been_on{false};
  std::atomic<int> asked_for_calls{0}, asked_for_kernels{0};
  static inline thread_local std::vector<uint64_t> open_events;

  void note(RuntimeCall call) {
    if (!is_on || standin_settings.delivers_nothing) return;
    call.torch_event = open_events.empty() ? 0 : open_events.back();
    std::lock_guard lock(mutex);
    calls.push_back(std::move(call));
  }
};

inline Tracer& tracer = *new Tracer;  // Never destroyed, as autograd's threads outlive the statics.

class Session : public libkineto::IActivityProfilerSession {
 public:
  explicit Session(bool with_kernels) : with_kernels_(with_kernels) {}

  void start() override {
    std::lock_guard lock(tracer.mutex);
    tracer.calls.clear();
    tracer.is_on = tracer.has_been_on = true;
  }
  void stop() override { tracer.is_on = false; }
  void pushCorrelationId(uint64_t id) override { Tracer::open_events.push_back(id); }
  void popCorrelationId() override {
    if (!Tracer::open_events.empty()) Tracer::open_events.pop_back();
  }

  void processTrace(libkineto::ActivityLogger& logger, libkineto::getLinkedActivityCallback find, int64_t, int64_t)
      override {
    std::lock_guard lock(tracer.mutex);
    static int32_t correlation = 0;  // As CUPTI's do, these rise for good, and can collide with torch's own.
    for (const RuntimeCall& call : std::exchange(tracer.calls, {})) {
      const auto* linked = call.torch_event ? find(call.torch_event) : nullptr;
      auto& on_host = add(ActivityType::CUDA_RUNTIME, call.name, ++correlation, linked);
      on_host.startTime = call.start;
      on_host.endTime = call.end;
      on_host.device = libkineto::processId();
      on_host.resource = on_host.threadId = call.thread;
      on_host.flow.start = call.work.has_value();
      on_host.log(logger);
      if (!call.work || !with_kernels_ || is_lost(*call.work)) continue;

      const Work& work = *call.work;
      auto& on_device = add(work.type, work.name, correlation, linked);
      on_device.startTime = work.start;
      on_device.endTime = work.start + (work.end - work.start) * standin_settings.reported_percent / 100;
      on_device.device = work.device + standin_settings.first_traced_id;
      on_device.resource = work.stream;
      on_device.addMetadata("device", on_device.device);
      on_device.addMetadata("stream", work.stream);
      on_device.log(logger);
    }
  }

  void processTrace(libkineto::ActivityLogger&) override {}
  std::vector<std::string> errors() override { return {}; }
  std::unique_ptr<libkineto::DeviceInfo> getDeviceInfo() override { return nullptr; }
  std::vector<libkineto::ResourceInfo> getResourceInfos() override { return {}; }
  std::unique_ptr<libkineto::CpuTraceBuffer> getTraceBuffer() override { return std::move(buffer_); }

 private:
  libkineto::GenericTraceActivity& add(
      ActivityType type, const std::string& name, int32_t correlation, const libkineto::ITraceActivity* linked) {
    buffer_->emplace_activity(buffer_->span, type, name);
    auto& activity = *buffer_->activities.back();
    activity.id = correlation;
    activity.linked = linked;
    activity.flow.id = correlation;
    activity.flow.type = libkineto::kLinkAsyncCpuGpu;
    activity.addMetadata("correlation", correlation);
    return activity;
  }

  bool is_lost(const Work& work) {
    const std::string named = standin_settings.loses_named;
    return ++kernels_ <= standin_settings.loses_first || (!named.empty() && work.name.find(named) != std::string::npos);
  }

  const bool with_kernels_;
  int64_t kernels_ = 0;
  std::unique_ptr<libkineto::CpuTraceBuffer> buffer_ = std::make_unique<libkineto::CpuTraceBuffer>();
};

class Profiler : public libkineto::IActivityProfiler {
  using Activities = std::set<ActivityType>;
  using SessionPointer = std::unique_ptr<libkineto::IActivityProfilerSession>;

 public:
  const std::string& name() const override { return name_; }
  const Activities& availableActivities() const override { return available_; }

  SessionPointer configure(const Activities& asked, const libkineto::Config&) override {
    const bool calls = asked.count(ActivityType::CUDA_RUNTIME), kernels = asked.count(ActivityType::CONCURRENT_KERNEL);
    tracer.asked_for_calls += calls;
    tracer.asked_for_kernels += kernels;
    return calls ? std::make_unique<Session>(kernels) : nullptr;
  }
  SessionPointer configure(int64_t, int64_t, const Activities& asked, const libkineto::Config& config) override {
    return configure(asked, config);
  }

 private:
  const std::string name_ = "standin";
  const Activities available_{ActivityType::CUDA_RUNTIME, ActivityType::CONCURRENT_KERNEL, ActivityType::GPU_MEMCPY};
};

}  // namespace standin
