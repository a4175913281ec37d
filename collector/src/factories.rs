use profcol_pipeline::Registry;
use profcol_profiling_receiver::ProfilingFactory;

/// The components that `profcol` is built with.
pub fn components() -> Registry {
    let mut registry = Registry::default();
    registry
        .receiver(ProfilingFactory {
            namer: Some(profcol_symbolize_processor::for_frame_types),
            ..Default::default()
        })
        .receiver(profcol_otlp_receiver::OtlpReceiverFactory)
        .receiver(profcol_pprof_receiver::PprofReceiverFactory)
        .processor(profcol_attributes_processor::AttributesFactory)
        .processor(profcol_attributes_processor::ResourceFactory)
        .processor(profcol_batch_processor::BatchFactory)
        .processor(profcol_frames_processor::FramesFactory)
        .processor(profcol_k8s_attributes::K8sAttributesFactory)
        .processor(profcol_memory_limiter::MemoryLimiterFactory)
        .processor(profcol_ottl::FilterFactory)
        .processor(profcol_ottl::TransformFactory)
        .processor(profcol_resource_detection::ResourceDetectionFactory)
        .processor(profcol_symbolize_processor::SymbolizeFactory)
        .processor(profcol_trace_correlation::TraceCorrelationFactory)
        .exporter(profcol_file_exporter::FileExporterFactory)
        .exporter(profcol_debug_exporter::DebugFactory)
        .exporter(profcol_debug_exporter::NopFactory {})
        .exporter(profcol_otlp_exporter::OtlpGrpcFactory)
        .exporter(profcol_otlp_exporter::OtlpHttpFactory)
        .exporter(profcol_parquet_exporter::ParquetExporterFactory)
        .exporter(profcol_pprof_exporter::PprofExporterFactory)
        .exporter(profcol_viewer::ViewerFactory)
        .extension(profcol_auth::BasicAuthFactory)
        .extension(profcol_auth::BearerTokenAuthFactory)
        .extension(profcol_file_storage::FileStorageFactory)
        .extension(profcol_health_check::HealthCheckFactory)
        .extension(profcol_profiling_receiver::OffCpuFactory);
    registry
}
