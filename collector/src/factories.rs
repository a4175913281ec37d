use profcol_pipeline::Registry;

/// The components that `profcol` is built with.
pub fn components() -> Registry {
    let mut registry = Registry::default();
    registry
        .receiver(profcol_profiling_receiver::ProfilingFactory::default())
        .processor(profcol_symbolize_processor::SymbolizeFactory)
        .exporter(profcol_debug_exporter::DebugFactory)
        .exporter(profcol_debug_exporter::NopFactory {})
        .exporter(profcol_otlp_exporter::OtlpGrpcFactory)
        .exporter(profcol_otlp_exporter::OtlpHttpFactory)
        .exporter(profcol_pprof_exporter::PprofExporterFactory);
    registry
}
