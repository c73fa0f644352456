{{- if and (.Values.agent).enabled (not .Values.observe) -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tenon-agent
  namespace: {{ .Release.Namespace | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tenon-agent
rules:
  # The admission policy below limits this to one condition of the agent's own Node.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: tenon-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tenon-agent}
subjects:
  - {kind: ServiceAccount, name: tenon-agent, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: tenon-agent
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes/status], operations: [UPDATE]}
  matchConditions:
    - name: agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:tenon-agent'
  variables:
    - {name: new, expression: dyn(object)}
    - {name: old, expression: dyn(oldObject)}
    # The API server itself changes the first two.
    - {name: open, expression: "['managedFields', 'resourceVersion', 'conditions']"}
  validations:
    - message: The agent may only report on the Node that it runs on
      expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.name]
    # The status subresource can also change labels and annotations.
    - message: The agent may only set the condition tenon.dev/ScheduledEvent
      expression: >-
        ['metadata', 'status'].all(part,
          variables.old[part].all(field, field in variables.open || field in variables.new[part]) &&
          variables.new[part].all(field, field in variables.open ||
            (field in variables.old[part] && variables.new[part][field] == variables.old[part][field]))) &&
        variables.new.status.?conditions.orValue([]).filter(it, it.type != 'tenon.dev/ScheduledEvent') ==
        variables.old.status.?conditions.orValue([]).filter(it, it.type != 'tenon.dev/ScheduledEvent')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: tenon-agent
spec:
  policyName: tenon-agent
  validationActions: [Deny]
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tenon-agent
  namespace: {{ .Release.Namespace | quote }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tenon-agent}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tenon-agent}
    spec:
      serviceAccountName: tenon-agent
      priorityClassName: system-node-critical
      hostNetwork: {{ .Values.agent.hostNetwork }}
      dnsPolicy: Default
      enableServiceLinks: false
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - operator: Exists
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: tenon.dev/azurenodeclass, operator: Exists}
      containers:
        - name: agent
          image: {{ include "tenon.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [agent]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: METADATA_ENDPOINT, value: {{ quote .Values.agent.metadataEndpoint }}}
            - {name: LOG_LEVEL, value: {{ quote .Values.logLevel }}}
          # It requests nothing, so that it fits on nodes that are already full.
          resources:
            requests: {cpu: "0", memory: "0"}
            limits: {memory: 64Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
