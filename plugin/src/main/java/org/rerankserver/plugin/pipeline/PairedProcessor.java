package org.rerankserver.plugin.pipeline;

import org.opensearch.search.pipeline.AbstractProcessor;
import org.rerankserver.plugin.search.RerankParams;

/** Either half of a {@code grpc_rerank} pipeline. Neither may have its failures ignored. */
abstract class PairedProcessor extends AbstractProcessor {
    PairedProcessor(String tag, String description) {
        super(tag, description, false);
    }

    @Override
    public final String getType() {
        return RerankParams.NAME;
    }
}
