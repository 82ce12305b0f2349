package org.rerankserver.plugin;

import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.function.Supplier;
import org.opensearch.cluster.metadata.IndexNameExpressionResolver;
import org.opensearch.cluster.service.ClusterService;
import org.opensearch.common.settings.Setting;
import org.opensearch.core.common.io.stream.NamedWriteableRegistry;
import org.opensearch.core.xcontent.NamedXContentRegistry;
import org.opensearch.env.Environment;
import org.opensearch.env.NodeEnvironment;
import org.opensearch.plugins.Plugin;
import org.opensearch.plugins.SearchPipelinePlugin;
import org.opensearch.plugins.SearchPlugin;
import org.opensearch.repositories.RepositoriesService;
import org.opensearch.script.ScriptService;
import org.opensearch.search.SearchExtBuilder;
import org.opensearch.search.fetch.FetchSubPhase;
import org.opensearch.search.pipeline.Processor;
import org.opensearch.search.pipeline.SearchRequestProcessor;
import org.opensearch.search.pipeline.SearchResponseProcessor;
import org.opensearch.threadpool.ThreadPool;
import org.opensearch.transport.client.Client;
import org.opensearch.watcher.ResourceWatcherService;
import org.rerankserver.plugin.features.FeatureFetchPhase;
import org.rerankserver.plugin.features.FeaturePlan;
import org.rerankserver.plugin.pipeline.ProcessorFactories;
import org.rerankserver.plugin.rpc.Servers;
import org.rerankserver.plugin.search.RerankParams;
import org.rerankserver.plugin.search.RerankReport;

/** Registers the two processors, the fetch sub-phase, the {@code ext} blocks and the servers' setting. */
public final class GrpcRerankPlugin extends Plugin implements SearchPlugin, SearchPipelinePlugin {
    private final Servers servers = new Servers();
    private final ProcessorFactories factories = new ProcessorFactories(servers);

    @Override
    public List<Setting<?>> getSettings() {
        return List.of(Servers.ADDRESS);
    }

    @Override
    public Collection<Object> createComponents(
            Client client,
            ClusterService clusterService,
            ThreadPool threadPool,
            ResourceWatcherService resourceWatcherService,
            ScriptService scriptService,
            NamedXContentRegistry xContentRegistry,
            Environment environment,
            NodeEnvironment nodeEnvironment,
            NamedWriteableRegistry namedWriteableRegistry,
            IndexNameExpressionResolver indexNameExpressionResolver,
            Supplier<RepositoriesService> repositoriesService) {
        servers.start(environment.settings(), clusterService.getClusterSettings(), threadPool.generic());
        return List.of();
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
