"""The arguments of Megatron-LM and Megatron-Bridge that do not change what a trained model computes.

Any other that is switched on is either understood (see `stated`) or reported, so a new release cannot change a model
in silence. Wildcards are kept to topics that have no bearing on a model's definition.
"""

from fastconv.settings.unknown import Names

_DATA = """
    *data_path *data_args_path data_cache_path data_sharding dataloader_* num_workers num_dataset_builder_threads
    mmap_bin_files mock_data split mid_level_dataset_surplus per_dataset_sequences_path object_storage_cache_path
    s3_cache_path fim_* sft* *seq_length variable_seq_lengths create_attention_mask_in_dataloader eod_mask_loss
    reset_attention_mask reset_position_ids *batch_size *batch_size_schedule decrease_batch_size_if_needed
    _is_global_batch_size_explicitly_specified sequence_packing_scheduler
    *tokenizer* tiktoken_* special_tokens chat_template merge_file vocab_file vocab_extra_ids trust_remote_code
    use_gigatoken allow_ambiguous_pad_tokens generation_config hf_model_* *_token_id ignore_index
    pretrained_model_name max_seq_length_per_sample language_max_sequence_length pad_packed_seq_alignment return_dict
"""
_TRAINING = """
    lr lr_* min_lr decoupled_* *weight_decay* apply_wd_to_qk_layernorm adam_* sgd_* lion_* muon_* soap_* *optim*
    *opt_param_scheduler clip_grad hysteresis *loss_scale* *loss_coeff *_dropout calculate_per_token_loss
    qk_clip* seed *init_method* perform_initialization use_cpu_initialization init_model_with_meta_device
    data_parallel_random_init train_* *_samples *iteration *iterations iterations_to_skip iter_per_epoch skip_train
    do_train do_valid do_test eval_* start_eval_at_iter *validation* finetune freeze_* test_mode
    num_floating_point_operations_so_far perform_rl_step rl_* grpo_* langrl_* refit_method logits_load_* logits_save_*
    moe_router_bias_update_rate moe_input_jitter_eps moe_token_drop_policy moe_*upcycling* moe_enable_routing_replay
    moe_router_skip_muon mtp_loss_scaling_factor mtp_detach_heads mtp_enabled mtp_*_loss_weight mtp_kd_*
    mtp_loss_* mtp_normalize_loss_by_main_tokens
"""
_PRECISION = """
    bf16 fp16 fp8* *_fp8* fp4* *_dtype *_in_bf16 first_last_layers_bf16 *_in_fp32 fp32_residual_connection
    *fp32_accumulation fp16_lm_cross_entropy apply_query_key_layer_scaling disable_bf16_reduced_precision_matmul
    enable_autocast quant_recipe *kitchen* te_precision_config_file tp_only_amax_red *mxfp8* deterministic_mode
    batch_invariant_* moe_router_padding_for_quantization *_use_quantization
"""
_PARALLELISM = """
    *_parallel_size *_parallel_sizes *_num_weight_shards rank local_rank world_size sequence_parallel parallel_output
    scatter_* pipeline_model_parallel_* num_layers_per_virtual_pipeline_stage num_virtual_stages_per_pipeline_rank
    decoder_*_pipeline_num_layers num_layers_in_*_pipeline_stage account_for_*_in_pipeline_split mtp_standalone
    standalone_embedding_stage microbatch_group_size_per_vp_stage encoder_num_layers hybrid_context_parallel
    max_seqlen_per_dp_cp_rank *cp_layout linear_cp_mode cp_comm_type tp_comm_* *p2p* overlap_* ep_overlap_* align_*
    ddp_* *fsdp* *hsdp *_sharding_strategy distributed_* *nccl* *gloo* *sharp* symmetric_ar_type high_priority_*
    disable_symmetric_registration lazy_mpu_init use_tp_pp_dp_mapping create_all_gather_group fake_process_group
    async_* *gtp_* *wgrad* suggested_communication_unit_size use_layer_wise_param_layout *_sync_func *grad_scale_func
    finalize_model_grads_func make_vocab_size_divisible_by padded_vocab_size *pad_vocab* moe_extended_tp
    moe_token_dispatcher_type moe_*deepep* moe_hybridep_* moe_ncclep_* moe_flex_dispatcher_* moe_shared_expert_overlap
    tensor_parallel_num_* dynamic_context_parallel cp_partition_mode dist_train add_encoder add_decoder
"""
_SPEED = """
    *_fusion *_fusion_impl *fused_* *_fuser *flash* attention_backend transformer_impl *cuda_graph* *recompute*
    *offload* pin_cpu_* distribute_saved_activations *_activation_checkpoints deallocate_pipeline_outputs
    *persist_layer_norm memory_efficient_layer_norm clone_scatter_output_in_embedding empty_unused_memory_level
    manual_gc* mlp_chunks_for_* disable_parameter_transpose_cache *te_rng_tracker use_te_activation_func
    use_transformer_engine_full_layer_spec *grouped_gemm* moe_use_grouped_tensor moe_single_grouped_* moe_paged_stash*
    moe_permute_* cache_mla_latents inference_* use_inference_optimized_layers use_legacy_static_engine
    *chunked_prefill max_tokens_to_oom num_speculative_tokens onnx_safe enable_experimental *use_mcore_models
    offset_sampling_seed_by_dp_rank rmsnorm_impl *kernel_backend gdn_conv_pad_alignment moe_megakernel_*
"""
_BOOKKEEPING = """
    save save_* load load_* no_load_* no_save_* *ckpt* *checkpoint* replication* verify_integrity log_* *logg* timers
    non_persistent_*
    timing_* tensorboard_* wandb_* otel_* app_tag_* *profile* record_* nvtx_ranges memory_snapshot_path dump_*
    flight_recorder_* moe_routing_trace_* barrier_with_L1_time check_* rerun_* result_rejected_tracker_filename
    error_injection_* fault_injector_* *straggler* inprocess_* exit_* adlr_* ft_* enable_ft_package calc_ft_timeouts
    gpu_sniff_test_interval run_workload_inspector_server enable_msc disable_msc_deprecated yaml_cfg model_type
    add_position_embedding use_rotary_position_embeddings disable_bias_linear allow_transformer_engine
    _builder_ is_vision_language
"""
# Defaults that matter only under a switch which `stated` knows, or for other kinds of model.
_DORMANT = """
    mamba_* use_mamba_mem_eff_path gdp_* dsa_* csa_* mhc_* mup_* relative_attention_* bert_* biencoder_* ict_* indexer_*
    retriever_* retro_* query_in_block_prob short_seq_prob mask_factor mask_prob mask_type sample_rate dino_* vision_*
    swin_* img_h img_w patch_dim num_channels num_classes classes_fraction data_per_class_fraction head_lr_mult
    moe_router_qb_* moe_router_quantile_balancing_* hash_moe_vocab_size output_projection_*
"""

HARMLESS = Names(_DATA + _TRAINING + _PRECISION + _PARALLELISM + _SPEED + _BOOKKEEPING + _DORMANT)
