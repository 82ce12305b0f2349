package org.rerankserver.plugin;

import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.function.Supplier;
import org.opensearch.cluster.metadata.IndexNameExpressionResolver;
import org.opensearch.cluster.node.DiscoveryNodes;
import org.opensearch.cluster.service.ClusterService;
import org.opensearch.common.settings.ClusterSettings;
import org.opensearch.common.settings.IndexScopedSettings;
import org.opensearch.common.settings.Setting;
import org.opensearch.common.settings.Settings;
import org.opensearch.common.settings.SettingsFilter;
import org.opensearch.core.common.io.stream.NamedWriteableRegistry;
import org.opensearch.plugins.ActionPlugin;
import org.opensearch.plugins.ReloadablePlugin;
import org.opensearch.plugins.SearchPipelinePlugin;
import org.opensearch.plugins.SearchPlugin;
import org.opensearch.rest.RestController;
import org.opensearch.rest.RestHandler;
import org.opensearch.search.SearchExtBuilder;
import org.opensearch.search.fetch.FetchSubPhase;
import org.opensearch.search.pipeline.Processor;
import org.opensearch.search.pipeline.SearchRequestProcessor;
import org.opensearch.search.pipeline.SearchResponseProcessor;
import org.opensearch.threadpool.ThreadPool;
import org.rerankserver.plugin.features.FeatureFetchPhase;
import org.rerankserver.plugin.features.FeaturePlan;
import org.rerankserver.plugin.host.Host;
import org.rerankserver.plugin.pipeline.ProcessorFactories;
import org.rerankserver.plugin.rpc.Servers;
import org.rerankserver.plugin.search.RerankParams;
import org.rerankserver.plugin.search.RerankReport;
import org.rerankserver.plugin.stats.Counters;
import org.rerankserver.plugin.stats.StatsAction;
import org.rerankserver.plugin.stats.StatsEndpoint;

/** Registers the two processors, the fetch sub-phase, the {@code ext} blocks, the settings and the statistics. */
public final class GrpcRerankPlugin extends Host.BasePlugin
        implements SearchPlugin, SearchPipelinePlugin, ActionPlugin, ReloadablePlugin {
    private final Servers servers = new Servers();
    private final Counters counters = new Counters();
    private final ProcessorFactories factories = new ProcessorFactories(servers, counters);

    @Override
    public List<Setting<?>> getSettings() {
        return Servers.settings();
    }

    @Override
    protected Collection<Object> start(Settings settings, ClusterService cluster, ThreadPool threads) {
        servers.start(settings, cluster.getClusterSettings(), threads.generic());
        return List.of(new StatsAction.Source(() -> Map.of("searches", counters.stats(), "servers", servers.stats())));
    }

    @Override
    public void reload(Settings keystore) {
        servers.reload(keystore);
    }

    @Override
    public List<ActionHandler<?, ?>> getActions() {
        return List.of(new ActionHandler<>(StatsAction.TYPE, StatsAction.class));
    }

    @Override
    public List<RestHandler> getRestHandlers(
            Settings settings,
            RestController controller,
            ClusterSettings clusterSettings,
            IndexScopedSettings indexSettings,
            SettingsFilter filter,
            IndexNameExpressionResolver indexNames,
            Supplier<DiscoveryNodes> nodes) {
        return List.of(new StatsEndpoint());
    }

    @Override
    public List<SearchExtSpec<?>> getSearchExts() {
        return List.of(new SearchExtSpec<>(RerankParams.NAME, RerankParams::new, RerankParams::parse));
    }

    /** These cross between nodes but have no parser, so a searcher cannot write them. */
    @Override
    public List<NamedWriteableRegistry.Entry> getNamedWriteables() {
        return List.of(
                new NamedWriteableRegistry.Entry(SearchExtBuilder.class, FeaturePlan.NAME, FeaturePlan::new),
                new NamedWriteableRegistry.Entry(SearchExtBuilder.class, RerankReport.NAME, RerankReport::new));
    }

    @Override
    public List<FetchSubPhase> getFetchSubPhases(FetchPhaseConstructionContext context) {
        return List.of(new FeatureFetchPhase());
    }

    @Override
    public Map<String, Processor.Factory<SearchRequestProcessor>> getRequestProcessors(Parameters parameters) {
        return Map.of(RerankParams.NAME, factories.request(parameters));
    }

    @Override
    public Map<String, Processor.Factory<SearchResponseProcessor>> getResponseProcessors(Parameters parameters) {
        return Map.of(RerankParams.NAME, factories.response(parameters));
    }

    @Override
    public void close() {
        servers.close();
    }
}
