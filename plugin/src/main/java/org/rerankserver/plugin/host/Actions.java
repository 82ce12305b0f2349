package org.rerankserver.plugin.host;

import org.opensearch.action.ActionRequest;
import org.opensearch.action.ActionType;
import org.opensearch.core.action.ActionListener;
import org.opensearch.core.action.ActionResponse;

/** Runs an action as the node's client does. {@code Host}, beside it, is in opensearch-2/ and opensearch-3/. */
public interface Actions {
    <R extends ActionResponse> void execute(ActionType<R> type, ActionRequest request, ActionListener<R> listener);
}
