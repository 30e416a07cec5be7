#include "train/torch/learner.h"

#include <ATen/Context.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/GradMode.h>

#include "train/torch/gpu.h"

namespace octile::train {
namespace {

/// Enough for cuDNN to choose its kernels, and for all that is allocated once to be.
constexpr int kStepsBeforeCapture = 3;

std::set<std::string> variables_of(const Task& task) {
  std::set<std::string> names;
  for (const ParameterGroup& group : task.groups) names.insert(group.constants.begin(), group.constants.end());
  for (const Node& node : task.graph.nodes) {
    if (node.attributes.contains("live")) names.insert({node.inputs.at(3), node.inputs.at(4)});
  }
  return names;
}

Tensor controls_of(const std::vector<Step>& steps) {
  std::vector<float> values;
  for (const Step& step : steps) {
    values.insert(values.end(), step.rates.begin(), step.rates.end());
    values.insert(values.end(), step.knobs.begin(), step.knobs.end());
  }
  return Tensor::from({std::ssize(steps), std::ssize(values) / std::ssize(steps)}, values);
}

}  // namespace

Learner::Learner(const Task& task, at::Device device)
    : device_(device),
      loss_name_(task.loss),
      knob_names_(task.knobs),
      interpreter_(task.graph, variables_of(task), device),
      controls_(at::zeros({std::ssize(task.groups) + std::ssize(task.knobs)}, device)),
      step_count_(at::zeros({}, device)),
      loss_(at::zeros({}, device)) {
  for (const std::string& name : variables_of(task)) state_[name] = interpreter_.constant(name);
  state_["optimizer:steps"] = step_count_;
  for (const ParameterGroup& settings : task.groups) {
    Group& group = groups_.emplace_back(Group{settings});
    for (const std::string& name : settings.constants) {
      const at::Tensor& parameter = interpreter_.constant(name);
      group.momenta.push_back(state_["optimizer:momentum:" + name] = at::zeros_like(parameter));
      if (settings.uses_adam) group.squares.push_back(state_["optimizer:square:" + name] = at::zeros_like(parameter));
      group.parameters.push_back(parameter.set_requires_grad(true));
    }
  }
}

Values Learner::on_device(const TensorMap& feed) const {
  Values values;
  for (const auto& [name, tensor] : feed) values[name] = to_torch(tensor, device_);
  return values;
}

TensorMap Learner::run(const TensorMap& feed, const std::vector<std::string>& tensors) {
  const c10::NoGradGuard no_gradients;
  TensorMap results;
  for (const auto& [name, value] : interpreter_.run(on_device(feed), tensors, {})) results[name] = from_torch(value);
  return results;
}

at::Tensor Learner::differentiate(Values feed, Pass pass) {
  for (std::int64_t place = std::ssize(groups_); const std::string& knob : knob_names_) feed[knob] = controls_[place++];
  const at::Tensor loss = interpreter_.run(std::move(feed), {loss_name_}, pass).at(loss_name_).mul(pass.share);
  if (loss.requires_grad()) loss.backward();
  return loss.detach();
}

std::vector<at::Tensor> Learner::gradients_of(Group& group) {
  std::vector<at::Tensor> gradients;
  for (at::Tensor& parameter : group.parameters) {
    at::Tensor& gradient = parameter.mutable_grad();
    // The fused optimizers need equal strides, even along axes of length 1.
    if (!gradient.defined()) gradient = at::zeros_like(parameter);
    if (gradient.strides() != parameter.strides()) gradient = at::zeros_like(parameter).copy_(gradient);
    gradients.push_back(gradient);
  }
  return gradients;
}

void Learner::apply_gradients() {
  const c10::NoGradGuard no_gradients;
  step_count_.add_(1);
  for (std::int64_t place = 0; Group& group : groups_) {
    const at::Tensor rate = controls_[place++];
    if (group.parameters.empty()) continue;
    const std::vector<at::Tensor> gradients = gradients_of(group);
    const double decay = group.settings.weight_decay;
    if (group.settings.uses_adam) {
      const std::vector<at::Tensor> counts(gradients.size(), step_count_);
      at::_fused_adamw_(group.parameters, gradients, group.momenta, group.squares, {}, counts, rate, 0.9, 0.999, decay,
                        1e-8, false, false);
    } else {
      at::_fused_sgd_(group.parameters, gradients, group.momenta, decay, 0.9, rate, 0, true, false, false);
    }
    for (at::Tensor& parameter : group.parameters) parameter.mutable_grad().reset();
  }
}

Tensor Learner::gradient(const std::vector<Part>& parts, const Step& step, bool flat) {
  at::manual_seed(step.seed);
  controls_.copy_(to_torch(controls_of({step}), device_)[0]);
  loss_.zero_();
  for (const Part& part : parts)
    loss_.add_(differentiate(on_device(part.feed), {true, step.freezes_statistics, part.share}));
  std::vector<at::Tensor> values;
  for (Group& group : groups_) {
    if (!flat) break;
    for (const at::Tensor& each : gradients_of(group)) values.push_back(each.reshape({-1}));
  }
  values.push_back(loss_.reshape({1}));
  return from_torch(at::cat(values));
}

void Learner::update(const Tensor& values) {
  if (values.size() > 1) {
    const at::Tensor flat = to_torch(values, device_);
    for (std::int64_t first = 0; Group& group : groups_) {
      for (const at::Tensor& each : gradients_of(group)) {
        each.copy_(flat.narrow(0, first, each.numel()).view(each.sizes()));
        first += each.numel();
      }
    }
  }
  apply_gradients();
}

bool Learner::hold(const TensorMap& sample, std::int64_t index, std::int64_t count) {
  try {
    for (const auto& [name, value] : on_device(sample)) {
      // Picking rows keeps only the plain order of axes, so images are held with their channels moved to the end.
      const at::Tensor row = value.dim() == 4 ? value.movedim(1, 3) : value;
      Shape sizes = row.sizes().vec();
      sizes[0] = count;
      if (index == 0) held_[name] = at::empty(sizes, row.options());
      held_.at(name).narrow(0, index, 1).copy_(row);
    }
    return true;
  } catch (const c10::OutOfMemoryError&) {
    held_.clear();
    return false;
  }
}

void Learner::step_on_held_samples() {
  Values feed;
  for (const auto& [name, all] : held_) {
    const at::Tensor picked = all.index_select(0, rows_);
    feed[name] = picked.dim() == 4 ? picked.movedim(3, 1) : picked;
  }
  loss_.copy_(differentiate(std::move(feed), {.is_step = true}));
  apply_gradients();
}

float Learner::steps(const Tensor& rows, const std::vector<Step>& steps) {
  const at::Tensor all_rows = to_torch(rows, device_);
  const at::Tensor all_controls = to_torch(controls_of(steps), device_);
  if (!rows_.defined()) rows_ = all_rows[0].clone();
  at::manual_seed(steps.front().seed);
  for (std::int64_t step = 0; step < std::ssize(steps); ++step) {
    rows_.copy_(all_rows[step]);
    controls_.copy_(all_controls[step]);
    if (device_.is_cuda() && held_steps_++ == kStepsBeforeCapture && !interpreter_.has_copied()) {
      captured_ = capture([this] { step_on_held_samples(); });
    }
    captured_ ? captured_() : step_on_held_samples();
  }
  return loss_.item().toFloat();
}

TensorMap Learner::state() {
  TensorMap values;
  for (const auto& [name, value] : state_) values[name] = from_torch(value);
  return values;
}

void Learner::restore(const TensorMap& state) {
  const c10::NoGradGuard no_gradients;
  for (const auto& [name, value] : on_device(state)) state_.at(name).copy_(value);
}

}  // namespace octile::train
