#include "foreign/layouts.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <initializer_list>

#include "formats/dcp/dcp.hpp"

namespace ckpt::internal {
namespace {

using Globs = std::vector<std::string>;

Globs joined(std::initializer_list<Globs> lists) {
  Globs all;
  for (const Globs& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

Globs inside(const Globs& folders, const Globs& files) {
  Globs all;
  for (const std::string& folder : folders) {
    for (const std::string& file : files) all.emplace_back(folder).append("/").append(file);
  }
  return all;
}

// What save_pretrained() writes for a model of Transformers, PEFT or Diffusers.
Globs model_files() {
  Globs all{"config.json", "generation_config.json", "adapter_config.json"};
  for (const std::string stem : {"model", "pytorch_model", "diffusion_pytorch_model", "adapter_model"}) {
    const bool is_transformers = stem == "model" || stem == "pytorch_model";
    for (const std::string extension : {".safetensors", ".bin"}) {
      if (is_transformers && (stem == "model") != (extension == ".safetensors")) continue;
      all.insert(all.end(),
                 {stem + extension, stem + extension + ".index.json", stem + "-#-of-#" += extension});
    }
  }
  return all;
}

Globs tokenizer_files() {
  return {"preprocessor_config.json",
          "processor_config.json",
          "tokenizer.json",
          "tokenizer.model",
          "tokenizer_config.json",
          "special_tokens_map.json",
          "added_tokens.json",
          "vocab.json",
          "vocab.txt",
          "merges.txt",
          "spiece.model",
          "sentencepiece.bpe.model",
          "chat_template.jinja"};
}

Globs dcp_files() { return {dcp_metadata_name, ".metadata.tmp", "__#.metadata", "__#_#.distcp"}; }

Globs deepspeed_files() {
  return {"*mp_rank_#_model_states.pt", "*mp_rank_#_optim_states.pt", "layer_#*-model_states.pt",
          "offloaded_tensors/rank#/*"};
}

// What the Trainer and Accelerate add for a model under FSDP or DeepSpeed.
Globs sharded_files() {
  return joined({{"pytorch_model_fsdp*.bin", "optimizer.bin", "latest", "zero_to_fp#.py"},
                 inside({"pytorch_model_fsdp_#", "optimizer_#"}, dcp_files()),
                 inside({"global_step#", "pytorch_model", "pytorch_model_#"}, deepspeed_files())});
}

Globs accelerate_files() {
  Globs all{"model_#.safetensors", "pytorch_model_#.bin", "optimizer_#_rank#.bin", "scaler.pt",
            "random_states_#.pkl", "custom_checkpoint_#.pkl",
            // The training scripts of Diffusers and kohya add these.
            "pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin", "train_state.json"};
  for (const std::string stem : {"optimizer", "scheduler", "sampler", "dl_state_dict"})
    all.insert(all.end(), {stem + ".bin", stem + "_#.bin"});
  const Globs components{"unet",
                         "unet_ema",
                         "unet_target",
                         "unet_teacher",
                         "transformer",
                         "text_encoder",
                         "text_encoder_#",
                         "controlnet",
                         "flux_controlnet",
                         "t#iadapter",
                         "prior",
                         "prior_ema",
                         "vqmodel",
                         "vqmodel_ema",
                         "autoencoderkl",
                         "autoencoderkl_ema",
                         "discriminator",
                         "ema_model"};
  return joined({all, model_files(), sharded_files(), inside(components, model_files())});
}

Globs megatron_files() {
  return joined({{"metadata.json", "common.pt", "integrity.json", "run_config.yaml", "train_state.pt"},
                 inside({"mp_rank_*"}, {"model_optim_rng.pt", "model_rng.pt", "optim.pt", "distrib_optim.pt",
                                        "layer_wise_optimizer_#.pt", "train_dataloader_dprank#.pt"}),
                 inside({"tokenizer"}, tokenizer_files())});
}

// The first row whose sign is in a folder applies.
const std::array<FolderLayout, 5>& folder_layouts() {
  static const std::array<FolderLayout, 5> layouts{{
      {.tool = "Hugging Face",
       .signs = {"trainer_state.json"},
       .markers = {"trainer_state.json"},
       .files = joined({{"trainer_state.json", "training_args.bin", "optimizer.pt", "scheduler.pt",
                         "scaler.pt", "rng_state.pth", "rng_state_#.pth"},
                        model_files(),
                        tokenizer_files(),
                        sharded_files()}),
       .may_lack_files = false},
      {.tool = "Accelerate",
       .signs = {"random_states_*.pkl"},
       .markers = {"random_states_0.pkl"},
       .files = accelerate_files()},
      {.tool = dcp_format,
       .signs = {dcp_metadata_name, "*.distcp"},
       .markers = {dcp_metadata_name},
       // Megatron and Lightning put files of their own beside those of PyTorch.
       .files = joined({dcp_files(), megatron_files(), {"meta.pt"}})},
      {.tool = "Megatron",
       .signs = {"mp_rank_*[0-9]"},
       .markers = inside({"mp_rank_00", "mp_rank_00_000", "mp_rank_00_000_000"},
                         {"model_optim_rng.pt", "model_rng.pt"}),
       .files = megatron_files()},
      {.tool = "DeepSpeed",
       .signs = {"*_model_states.pt", "*_optim_states.pt"},
       .markers = {"mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt"},
       .files = deepspeed_files()},
  }};
  return layouts;
}

bool matches_glob(const std::string& glob, const std::string& path) {
  return fnmatch(glob.c_str(), path.c_str(), FNM_PATHNAME) == 0;
}

std::string with_numbers_hidden(std::string_view path) {
  std::string shape;
  for (const char character : path) {
    const bool is_number = character >= '0' && character <= '9';
    if (!is_number || !shape.ends_with('#')) shape += is_number ? '#' : character;
  }
  return shape;
}

}  // namespace

const FolderLayout& trainer_layout() { return folder_layouts()[0]; }
const FolderLayout& accelerate_layout() { return folder_layouts()[1]; }

const FolderLayout& unknown_layout() {
  static const FolderLayout layout{
      .tool = "folder", .signs = {}, .markers = {}, .files = {"*", "*/*", "*/*/*", "*/*/*/*", "*/*/*/*/*"}};
  return layout;
}

std::span<const NameLayout> name_layouts() {
  static const std::vector<NameLayout> layouts{
      {.tool = llmc_tool,
       .names = {"model_{step:08}.bin", "DONE_{step:08}", "state_{step:08}_{rank:05}.bin"}},
      {.tool = "Hugging Face, Diffusers", .names = {"checkpoint-{step}/"}, .contents = &trainer_layout()},
      {.tool = "Accelerate", .names = {"checkpoint_{step}/"}},
      {.tool = "torchtitan", .names = {"step-{step}/"}},
      {.tool = "Megatron",
       .names = {"iter_{step}/"},
       .copy = "latest_train_state.pt",
       .copied_file = "train_state.pt"},
      {.tool = "DeepSpeed", .names = {"global_step{step}/"}},
      {.tool = "Composer", .names = {"ep{epoch}-ba{step}-rank{rank}.pt"}},
      {.tool = "Composer", .names = {"ep{epoch}-ba{step}/"}},
      {.tool = "fairseq",
       .names = {"checkpoint_{epoch}_{step}.pt"},
       .required_file = "checkpoint_last.pt",
       .copy = "checkpoint_last.pt"},
      {.tool = "fairseq",
       .names = {"checkpoint{epoch}.pt"},
       .required_file = "checkpoint_last.pt",
       .copy = "checkpoint_last.pt"},
      {.tool = "detectron2", .names = {"model_{step:07}.pth"}, .required_file = "last_checkpoint"},
      {.tool = "kohya",
       .names = {"*-step{step:08}.safetensors", "*-step{step:08}-state/"},
       .contents = &accelerate_layout()},
      {.tool = "kohya",
       .names = {"*-{epoch:06}.safetensors", "*-{epoch:06}-state/"},
       .contents = &accelerate_layout(),
       .has_bare_number = true},
  };
  return layouts;
}

const FolderLayout* layout_of_folder(std::span<const std::string> names) {
  for (const FolderLayout& layout : folder_layouts()) {
    if (std::ranges::find_first_of(layout.signs, names, matches_glob) != layout.signs.end()) return &layout;
  }
  return nullptr;
}

bool is_marker_of(const FolderLayout& layout, const std::string& path) {
  return std::ranges::count(layout.markers, path) > 0;
}

bool is_file_of(const FolderLayout& layout, std::string_view path) {
  const std::string shape = with_numbers_hidden(path);
  return std::ranges::any_of(layout.files, [&](const std::string& it) { return matches_glob(it, shape); });
}

bool may_hold_files_of(const FolderLayout& layout, std::string_view subfolder) {
  const std::string shape = with_numbers_hidden(subfolder);
  return std::ranges::any_of(layout.files, [&](const std::string& glob) {
    for (std::size_t end = glob.find('/'); end != std::string::npos; end = glob.find('/', end + 1)) {
      if (matches_glob(glob.substr(0, end), shape)) return true;
    }
    return false;
  });
}

}  // namespace ckpt::internal
