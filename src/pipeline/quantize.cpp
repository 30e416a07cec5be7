// The quantize job: prepare, calibrate, refine, check, write.

#include "octile/quantize.h"

#include <algorithm>
#include <optional>
#include <set>

#include "core/error.h"
#include "core/hash.h"
#include "core/machine.h"
#include "core/tensors.h"
#include "core/text.h"
#include "engine/session.h"
#include "graph/onnx_io.h"
#include "graph/recurrent.h"
#include "graph/simplify.h"
#include "pipeline/input_ranges.h"
#include "pipeline/samples.h"
#include "quant/diagnosis.h"
#include "quant/equalization.h"
#include "quant/layers.h"
#include "quant/preparation.h"
#include "quant/qdq_writer.h"
#include "quant/recurrent.h"
#include "quant/rules.h"
#include "quant/search.h"
#include "targets/targets.h"

namespace octile {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kMostEvaluationSamples = 128;
constexpr double kDoubtfulDb = 22;

void append(std::vector<std::string>& to, const std::vector<std::string>& sentences) {
  to.insert(to.end(), sentences.begin(), sentences.end());
}

fs::path beside(fs::path output, const char* extension) { return output.replace_extension(extension); }

/// With its external data, which is as large as the constants.
std::int64_t size_of(const fs::path& file, const Model& model) {
  std::uintmax_t constants = 0;
  for (const auto& [name, constant] : model.graph.constants) constants += constant.byte_size();
  return static_cast<std::int64_t>(std::max(fs::file_size(file), constants));
}

std::vector<Rule> rules_of(const QuantizeOptions& options) {
  std::vector<Rule> rules = options.config.empty() ? std::vector<Rule>{} : read_rules(options.config);
  for (const std::string& selector : options.keep_float) rules.push_back({selector, "float"});
  for (const std::string& text : options.overrides) rules.push_back(parse_rule(text));
  return rules;
}

Calibrator calibrator_of(const QuantizeOptions& options) {
  const std::optional<Calibrator> calibrator = parse_calibrator(options.calibrator);
  if (calibrator && calibrator->kind != Calibrator::Kind::Fixed) return *calibrator;
  fail_input("There is no calibrator '{}'. Choose auto, minmax, percentile, percentile:P, entropy, mse or octav.",
             options.calibrator);
}

/// What this and any other target would quantize, so that a change of target needs no new pass. Also the float inputs.
std::vector<std::string> tensors_to_watch(const Graph& graph, const Target& target, const Choices& choices) {
  std::set<std::string> tensors;
  const auto add = [&](const Placement& placement) {
    for (const std::string& tensor : quantized_tensors(graph, placement)) tensors.insert(tensor);
  };
  add(place_chosen(graph, target, choices));
  for (const Target& other : all_targets()) add(place(graph, other));
  for (const Node& node : graph.nodes) {
    if (!is_recurrent(node) || !recurrent_obstacle(graph, node).empty()) continue;
    for (const std::string& tensor : hidden_state_tensors(graph, node)) tensors.insert(tensor);
  }
  for (const TensorSpec& input : graph.inputs) {
    if (is_float(input.type)) tensors.insert(input.name);
  }
  return {tensors.begin(), tensors.end()};
}

std::string what_changed(const StatisticsKey& before, const StatisticsKey& now) {
  if (before.model != now.model) return "the model has";
  return before.preprocessing != now.preprocessing ? "the preprocessing has" : "the samples have";
}

class QuantizeJob {
 public:
  QuantizeJob(fs::path source, fs::path output, const QuantizeOptions& options)
      : source_(std::move(source)),
        output_(std::move(output)),
        statistics_file_(options.statistics.empty() ? beside(output_, ".stats") : options.statistics),
        options_(options),
        rules_(rules_of(options)),
        gather_{options.engine, options.batch, options.pad_mask} {}

  QuantizeResult run() && {
    candidate_.choices.calibrator = calibrator_of(options_);
    if (!options_.plan.empty()) read_plan();
    target_ = find_target(options_.plan.empty() ? options_.target : plan_.target);
    for (const fs::path& file : {output_, beside(output_, ".plan.json"), statistics_file_}) {
      check_output(file, {source_, options_.data.path, options_.eval_data.path, options_.config});
    }
    prepare_model();
    if (options_.plan.empty() || !options_.data.path.empty()) prepare_samples();
    if (options_.plan.empty()) {
      find_plan();
    } else {
      follow_plan();
    }
    if (evaluation_) check_on_evaluation_samples();
    summarize();
    write();
    return std::move(result_);
  }

 private:
  void read_plan() {
    plan_ = load_plan(options_.plan);
    const QuantizeOptions defaults;
    const bool other_target = options_.target != defaults.target && find_target(options_.target).name != plan_.target;
    if (other_target || !rules_.empty() || options_.calibrator != defaults.calibrator) {
      fail_input(
          "Cannot combine the Plan '{}' with another target, a calibrator or rules. Edit the Plan, or drop --plan.",
          options_.plan.string());
    }
  }

  void prepare_model() {
    original_ = load_model(source_);
    require_float_model(original_);
    result_.float_bytes = size_of(source_, original_);
    model_ = original_;
    if (!options_.outputs.empty()) cut_at_outputs(model_, options_.outputs);
    if (widen_to_float32(model_.graph)) {
      result_.notes.emplace_back(
          "The model's 16-bit float layers were widened to FP32; its inputs and outputs keep their types.");
    }
    simplify(model_, evaluate_constants, {.fold_batch_norm = options_.fold_batch_norm});
    // Of the model as given, so that a Plan outlives changes to the simplifier that keep the names it uses.
    model_hash_ = hash_graph(original_.graph, options_.fold_batch_norm ? 0 : 1);

    testbed_ = {.pad_mask = options_.pad_mask, .threads = resolve_threads(options_.engine.threads)};
    testbed_.runtime.operator_libraries = options_.engine.operator_libraries;
    MeasurablePart part = measurable_part(with_hidden_states(model_), unknown_operators(model_, testbed_.runtime));
    measurable_ = candidate_.model = std::move(part.model);
    testbed_.judged = std::move(part.judged);
    const GraphIndex index(measurable_.graph);
    for (const std::string& tensor : testbed_.judged) {
      const Node* source = source_of(measurable_.graph, index, tensor);
      if (source && (source->is("Softmax") || source->is("Sigmoid"))) testbed_.probabilities.insert(tensor);
    }
    append(result_.notes, part.notes);
    append(result_.notes, apply_rules(rules_, original_.graph, measurable_.graph, target_, candidate_.choices));
    if (!options_.pad_mask.empty() &&
        std::ranges::count(model_.graph.inputs, options_.pad_mask, &TensorSpec::name) == 0) {
      fail_input(
          "Cannot use '{}' as the padding mask: '{}' has no such input. Name an input that is 0 at padded positions.",
          options_.pad_mask, source_.string());
    }
  }

  void prepare_samples() {
    if (options_.data.path.empty())
      fail_input("Cannot quantize '{}' without samples. Give some with --data.", source_.string());
    samples_ = survey_samples(open_samples(options_.data, original_, options_.engine), testbed_.threads);
    for (const auto& [key, value] : samples_->dataset.metadata) original_.metadata[key] = model_.metadata[key] = value;
    if (!options_.eval_data.path.empty()) evaluation_ = open_samples(options_.eval_data, original_, options_.engine);
    for (const std::string& input : samples_->constant_inputs) {
      result_.warnings.push_back(formatted(
          "The input '{}' is the same in every sample. If it varies in use, vary it here; a state needs --state.",
          input));
    }

    const bool has_kept_out = !samples_->kept_out.empty();
    const std::vector<std::int64_t>& checked = has_kept_out ? samples_->kept_out : samples_->calibration;
    references_ =
        run_references(testbed_, measurable_, read_batches(samples_->dataset, checked, model_, testbed_.threads));
    result_.samples = samples_->dataset.size;
    result_.check_samples = std::ssize(checked);
    result_.checked_on = has_kept_out ? "kept-out samples" : "calibration samples";
    if (!has_kept_out) {
      result_.warnings.push_back(
          formatted("With only {}, none was kept out and the check is optimistic. Give a few hundred.",
                    counted(result_.samples, "sample")));
    }
  }

  /// Reuses what is saved and still valid, and gathers the rest.
  Statistics obtain_statistics() {
    StatisticsKey key{
        .model = hash_graph(model_.graph), .preprocessing = hash_text(options_.pad_mask), .samples = samples_->hash};
    for (const auto& [name, value] : samples_->dataset.metadata)
      key.preprocessing = hash_text(name + value, key.preprocessing);
    Statistics saved = fs::exists(statistics_file_) ? load_statistics(statistics_file_) : Statistics{.key = key};
    if (saved.key != key) {
      result_.notes.push_back(formatted("The statistics in '{}' were gathered again, because {} changed.",
                                        statistics_file_.string(), what_changed(saved.key, key)));
      saved = {.key = key};
    }
    std::vector<std::string> missing = tensors_to_watch(measurable_.graph, target_, candidate_.choices);
    std::erase_if(missing, [&](const std::string& tensor) { return saved.tensors.contains(tensor); });
    if (missing.empty() && !saved.tensors.empty()) {
      result_.notes.push_back(formatted("The statistics in '{}' were reused.", statistics_file_.string()));
      return saved;
    }
    saved.tensors.merge(
        gather_histograms(measurable_, missing, subset_of(samples_->dataset, samples_->calibration), gather_));
    save_statistics(saved, statistics_file_);
    return saved;
  }

  void find_plan() {
    candidate_.statistics = obtain_statistics();
    append(result_.notes, describe_inputs(model_.graph, candidate_.statistics));
    append(result_.warnings, find_non_finite(measurable_.graph, candidate_.statistics));
    for (const std::string& tensor :
         arrange(measurable_.graph, target_, candidate_.statistics, candidate_.choices).dead_tensors) {
      result_.warnings.push_back(formatted(
          "The tensor '{}' was zero or empty in every sample, so its readers stay in float. Add samples that reach it.",
          tensor));
    }

    const SearchContext context{target_,   testbed_, references_,
                                *samples_, gather_,  options_.effort == Effort::Max ? 4 : 1};
    if (options_.effort != Effort::Fast) append(result_.notes, refine(context, candidate_));
    adopt_candidate();
    if (std::ranges::any_of(result_.outputs, &OutputQuality::collapsed)) {
      append(result_.notes, repair(context, candidate_));
      adopt_candidate();
    }
    if (!collapsed_.empty()) spare_recurrent_layers();
    append(result_.notes, find_outlier_channels(plan_, candidate_.statistics));
  }

  /// The search runs in ONNX Runtime, which does not round hidden states. Only the engine's check sees that harm.
  void spare_recurrent_layers() {
    const Choices before = candidate_.choices;
    for (const LayerPlan& layer : plan_.layers) {
      if (!layer.recurrence || before.int8_nodes.contains(layer.name)) continue;
      candidate_.choices.float_nodes[layer.name] = "an output collapses when hidden states are rounded";
    }
    if (candidate_.choices.float_nodes == before.float_nodes) return;
    adopt_candidate();
    if (collapsed_.empty()) {
      result_.notes.emplace_back("An output had collapsed; keeping recurrent layers in float repaired it.");
      return;
    }
    candidate_.choices = before;
    adopt_candidate();
  }

  void adopt_candidate() {
    plan_ = make_plan(candidate_.model.graph, target_, candidate_.statistics, candidate_.choices);
    plan_.model_hash = model_hash_;
    plan_.equalizations = candidate_.equalizations;
    check();
  }

  void follow_plan() {
    if (plan_.model_hash != model_hash_) {
      fail_input(
          "Cannot apply the Plan '{}': it was made for another model than '{}', or with other BatchNorm "
          "folding. Quantize without --plan.",
          options_.plan.string(), source_.string());
    }
    if (!samples_) {
      result_.warnings.emplace_back("The model was not checked, because no samples were given. Add --data.");
      Session session(quantized(measurable_), options_.engine);
      result_.int8_mac_share = int8_mac_share(session.inspect(example_feed(options_.data, measurable_, 0)));
      return;
    }
    if (target_.finish || target_.write) {
      equalize(candidate_.model, plan_.equalizations);
      candidate_.statistics.tensors =
          gather_histograms(candidate_.model, tensors_to_watch(measurable_.graph, target_, {}),
                            subset_of(samples_->dataset, samples_->calibration), gather_);
    }
    check();
  }

  [[nodiscard]] Model quantized(const Model& float_model) const {
    Model model = apply_plan(float_model, plan_, target_.weights);
    if (target_.finish) target_.finish(model, candidate_.statistics);
    return model;
  }

  /// Runs the model that will be written in the engine.
  void check() {
    Session session(quantized(measurable_), options_.engine);
    Comparison total;
    for (std::size_t i = 0; i < references_.batches.size(); ++i) {
      const Batch& batch = references_.batches[i];
      total.merge(testbed_.compare(batch, references_.results[i], session.run(batch.feed)));
    }
    result_.outputs = total.qualities();
    result_.int8_mac_share = int8_mac_share(session.inspect(references_.batches.front().feed));
    collapsed_.clear();
    std::ranges::copy_if(result_.outputs, std::back_inserter(collapsed_), &OutputQuality::collapsed);
  }

  void check_on_evaluation_samples() {
    std::vector<std::int64_t> positions(std::min(evaluation_->size, kMostEvaluationSamples));
    for (std::int64_t i = 0; i < std::ssize(positions); ++i)
      positions[i] = i * evaluation_->size / std::ssize(positions);
    references_ =
        run_references(testbed_, measurable_, read_batches(*evaluation_, positions, model_, testbed_.threads));
    InputRangeCheck ranges(apply_plan(measurable_, plan_, target_.weights).graph);
    for (const Batch& batch : references_.batches) ranges.add(batch.feed);
    append(result_.warnings, ranges.warnings());
    const std::vector<OutputQuality> collapsed_before = collapsed_;
    check();
    if (collapsed_.empty()) collapsed_ = collapsed_before;
    result_.check_samples = std::ssize(positions);
    result_.checked_on = "evaluation samples";
  }

  void summarize() {
    const std::set<std::string> weighted{"Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU"};
    int widened = 0;
    for (const LayerPlan& layer : plan_.layers) {
      if (!layer.int8) result_.float_layers.push_back({layer.name, layer.reason});
      if (layer.int8 && weighted.contains(layer.op)) ++result_.int8_layers;
      widened += layer.reason.ends_with("fits INT32") ? 1 : 0;
    }
    if (widened > 0) {
      result_.notes.push_back(
          formatted("Weight scales were widened in {} so that each bias fits INT32; the Plan names them.",
                    counted(widened, "layer")));
    }
    for (const OutputQuality& output : collapsed_) {
      const bool in_slice = !output.worst_slice.empty() && output.worst_slice_sqnr_db < output.sqnr_db;
      result_.warnings.push_back(formatted(
          "The output '{}' has collapsed: its SQNR is {:.1f} dB{}. Do not deploy this model. Check that the samples "
          "are like "
          "those in use, and relax any rule or Plan entry that forces INT8.",
          output.name, output.sqnr_db,
          in_slice ? formatted(", and {:.1f} dB at {}", output.worst_slice_sqnr_db, output.worst_slice) : ""));
    }
    for (const OutputQuality& output : result_.outputs) {
      if (output.collapsed || output.sqnr_db >= kDoubtfulDb) continue;
      result_.warnings.push_back(
          formatted("The output '{}' keeps only {:.1f} dB, at which some results change. Measure the task before "
                    "deploying, and add --keep-float rules if it suffers.",
                    output.name, output.sqnr_db));
    }
    if (result_.int8_layers == 0) {
      result_.warnings.emplace_back(
          "No layer runs in INT8, so the model gains nothing. The Plan gives the reason for each layer.");
    }
    result_.passed = collapsed_.empty() && result_.int8_layers > 0;
  }

  void write() {
    const Model model = quantized(model_);
    save_model(model, output_);
    result_.quantized_bytes = size_of(output_, model);
    result_.files = {output_};
    const fs::path plan_file = beside(output_, ".plan.json");
    std::error_code absent;
    if (!fs::equivalent(plan_file, options_.plan, absent)) {
      save_plan(plan_, plan_file);
      result_.files.push_back(plan_file);
    }
    if (options_.plan.empty()) result_.files.push_back(statistics_file_);
    if (!target_.write) return;
    equalize(model_, plan_.equalizations);
    const TargetFiles own = target_.write({model_, model, plan_, candidate_.statistics, output_});
    result_.files.insert(result_.files.end(), own.files.begin(), own.files.end());
    append(result_.notes, own.notes);
    append(result_.warnings, own.warnings);
  }

  fs::path source_;
  fs::path output_;
  fs::path statistics_file_;
  const QuantizeOptions& options_;
  std::vector<Rule> rules_;
  GatherOptions gather_;
  Target target_;

  Model original_;    ///< As it was read.
  Model model_;       ///< Cut and simplified: what the Plan refers to.
  Model measurable_;  ///< The part of it that can be run and compared.
  std::uint64_t model_hash_ = 0;

  std::optional<CalibrationSet> samples_;
  std::optional<Dataset> evaluation_;
  Testbed testbed_;
  References references_;

  Candidate candidate_;
  Plan plan_;
  std::vector<OutputQuality> collapsed_;
  QuantizeResult result_;
};

}  // namespace

QuantizeResult quantize(const fs::path& model, const fs::path& output, const QuantizeOptions& options) {
  return QuantizeJob(model, output, options).run();
}

}  // namespace octile
