package org.rerankserver.plugin.pipeline;

import java.util.ArrayList;
import java.util.Collections;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.WeakHashMap;
import org.opensearch.cluster.node.DiscoveryNodes;
import org.opensearch.cluster.service.ClusterService;
import org.opensearch.core.xcontent.NamedXContentRegistry;
import org.opensearch.ingest.ConfigurationUtils;
import org.opensearch.plugins.SearchPipelinePlugin.Parameters;
import org.opensearch.search.pipeline.Processor;
import org.opensearch.search.pipeline.Processor.PipelineContext;
import org.opensearch.search.pipeline.Processor.PipelineSource;
import org.opensearch.search.pipeline.SearchRequestProcessor;
import org.opensearch.search.pipeline.SearchResponseProcessor;
import org.rerankserver.plugin.features.FeatureQuery;
import org.rerankserver.plugin.features.FieldSpec;
import org.rerankserver.plugin.rpc.Servers;
import org.rerankserver.plugin.search.RerankParams;
import org.rerankserver.plugin.stats.Counters;

/** Reads the two processors' settings, and pairs the processors of each pipeline. */
public final class ProcessorFactories {
    private static final String TYPE = RerankParams.NAME;
    private static final int MAX_SERVED_WINDOW = 1000;
    private static final int MAX_LOGGED_WINDOW = 10_000;
    private static final int MAX_TIMEOUT_MS = 60_000;

    private final Servers servers;
    private final Counters counters;
    private final FailureLog failures = new FailureLog();

    /**
     * Request processors that wait for their response processor. A factory cannot see the rest of its pipeline, but
     * OpenSearch builds the request processors first and gives one context object to all of a pipeline's factories.
     */
    private final Map<PipelineContext, WindowProcessor> unpaired = Collections.synchronizedMap(new WeakHashMap<>());

    public ProcessorFactories(Servers servers, Counters counters) {
        this.counters = counters;
        this.servers = servers;
    }

    public Processor.Factory<SearchRequestProcessor> request(Parameters parameters) {
        return (factories, tag, description, ignoreFailure, config, pipeline) -> {
            refuseIgnoreFailure(ignoreFailure);
            int window = ConfigurationUtils.readIntProperty(TYPE, tag, config, "window", 100);
            List<FeatureQuery> queries = readQueries(tag, config, parameters.namedXContentRegistry);
            if (pipeline.getPipelineSource() == PipelineSource.VALIDATE_PIPELINE) {
                queries.forEach(FeatureQuery::validate);
            }
            requireRange("window", window, MAX_LOGGED_WINDOW);
            ClusterService cluster = parameters.searchPipelineService.getClusterService();
            var processor = new WindowProcessor(
                    tag,
                    description,
                    window,
                    queries,
                    readFields(tag, config),
                    () -> majors(cluster.state().nodes()));
            require(unpaired.put(pipeline, processor) == null, "a pipeline takes only one such request processor.");
            return processor;
        };
    }

    public Processor.Factory<SearchResponseProcessor> response(Parameters parameters) {
        return (factories, tag, description, ignoreFailure, config, pipeline) -> {
            refuseIgnoreFailure(ignoreFailure);
            boolean log = ConfigurationUtils.readBooleanProperty(TYPE, tag, config, "log", false);
            String server = ConfigurationUtils.readStringProperty(TYPE, tag, config, "server", Servers.DEFAULT_NAME);
            int timeoutMs = ConfigurationUtils.readIntProperty(TYPE, tag, config, "timeout_ms", 200);
            requireRange("timeout_ms", timeoutMs, MAX_TIMEOUT_MS);
            WindowProcessor partner = unpaired.remove(pipeline);
            require(partner != null, "the response processor needs its own request processor in the same pipeline.");
            if (log) {
                partner.pair(WindowProcessor.Mode.LOG);
                return new LogProcessor(tag, description);
            }
            requireRange("window", partner.window(), MAX_SERVED_WINDOW);
            prepareServer(server, pipeline.getPipelineSource());
            partner.pair(WindowProcessor.Mode.SERVE);
            return new RerankProcessor(
                    tag,
                    description,
                    request -> servers.rerank(server, request, timeoutMs),
                    fallback -> servers.missed(server, fallback),
                    parameters.threadContext,
                    parameters.genericExecutor::accept,
                    failures,
                    counters);
        };
    }

    /** The whole cluster's, so that all pages of a search fare alike whichever copies answer them. */
    private static List<Integer> majors(DiscoveryNodes nodes) {
        int oldest = nodes.getSmallestNonClientNodeVersion().major;
        int newest = nodes.getLargestNonClientNodeVersion().major;
        return oldest == newest ? List.of(oldest) : List.of(oldest, newest);
    }

    private void prepareServer(String server, PipelineSource source) {
        // A stored pipeline must still load after its server's setting is removed. Its searches then fall back.
        require(
                source == PipelineSource.UPDATE_PIPELINE || servers.names().contains(server),
                "no server is named [" + server + "]. Set grpc_rerank.servers." + server
                        + ".address in the cluster's settings, or choose from " + servers.names() + ".");
        if (source == PipelineSource.UPDATE_PIPELINE) {
            servers.connect(server);
        }
    }

    private static List<FeatureQuery> readQueries(
            String tag, Map<String, Object> config, NamedXContentRegistry registry) {
        List<FeatureQuery> queries = new ArrayList<>();
        Set<String> columns = new HashSet<>();
        for (Map<String, Object> entry : entries(tag, config, "queries", Set.of("column", "template"))) {
            String column = ConfigurationUtils.readStringProperty(TYPE, tag, entry, "column");
            require(columns.add(column), "the column [" + column + "] is defined twice.");
            queries.add(new FeatureQuery(column, ConfigurationUtils.readMap(TYPE, tag, entry, "template"), registry));
        }
        return queries;
    }

    private static List<FieldSpec> readFields(String tag, Map<String, Object> config) {
        List<FieldSpec> fields = new ArrayList<>();
        for (Map<String, Object> entry : entries(tag, config, "fields", Set.of("path", "kind"))) {
            String path = ConfigurationUtils.readStringProperty(TYPE, tag, entry, "path");
            require(!path.isEmpty() && path.length() <= 255, "a field's path must have 1 to 255 characters.");
            fields.add(FieldSpec.of(path, ConfigurationUtils.readStringProperty(TYPE, tag, entry, "kind")));
        }
        return fields;
    }

    private static List<Map<String, Object>> entries(
            String tag, Map<String, Object> config, String name, Set<String> keys) {
        List<Map<String, Object>> entries = ConfigurationUtils.readOptionalList(TYPE, tag, config, name);
        if (entries == null) {
            return List.of();
        }
        for (Object entry : entries) {
            if (!(entry instanceof Map<?, ?> map && map.keySet().equals(keys))) {
                throw invalid("each entry of [" + name + "] must be an object with exactly the keys " + keys + ".");
            }
        }
        return entries;
    }

    private static void refuseIgnoreFailure(boolean ignoreFailure) {
        require(
                !ignoreFailure,
                "remove [ignore_failure]: it would return the whole window with its private fields. "
                        + "The processor falls back to the engine's order by itself.");
    }

    private static void requireRange(String key, int value, int max) {
        require(value >= 1 && value <= max, "[" + key + "] is " + value + "; expected 1 to " + max + ".");
    }

    private static void require(boolean met, String otherwise) {
        if (!met) {
            throw invalid(otherwise);
        }
    }

    private static IllegalArgumentException invalid(String message) {
        return new IllegalArgumentException(TYPE + ": " + message);
    }
}
