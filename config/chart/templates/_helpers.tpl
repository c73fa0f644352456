{{/* Names are fixed, so that Helm refuses a second release, which would buy for the same pods. */}}
{{- define "tenon.selector" -}}
app.kubernetes.io/name: tenon
{{- end }}

{{- define "tenon.metadata" -}}
name: tenon
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "tenon.selector" . | nindent 2 }}
{{- end }}

{{- define "tenon.subjects" -}}
subjects:
  - {kind: ServiceAccount, name: tenon, namespace: {{ .Release.Namespace | quote }}}
{{- end }}

{{- define "tenon.onlyTenon" -}}
matchConditions:
  - name: tenon
    expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:tenon'
{{- end }}

{{- define "tenon.image" -}}
{{- $repository := required "set image.repository to your own build of the Dockerfile" .Values.image.repository }}
{{- if .Values.image.digest }}
{{- printf "%s@%s" $repository .Values.image.digest }}
{{- else }}
{{- printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) }}
{{- end }}
{{- end }}

{{/* The container's variables, as a map. Empty ones are left out, so that envFrom can set them. */}}
{{- define "tenon.variables" -}}
{{- $azure := .Values.azure }}
{{- $needed := list "subscriptionID" "resourceGroup" "location" }}
{{- if ne $azure.credential "managed-identity" }}
{{- $needed = concat $needed (list "tenantID" "clientID") }}
{{- end }}
{{- if not .Values.envFrom }}
{{- range $needed }}
{{- $_ := required (printf "set azure.%s" .) (get $azure .) }}
{{- end }}
{{- end }}
{{- $gates := list }}
{{- range $name, $on := .Values.featureGates }}
{{- $gates = append $gates (printf "%s=%t" $name $on) }}
{{- end }}
AZURE_CLIENT_ID: {{ $azure.clientID | quote }}
AZURE_CLOUD: {{ $azure.cloud | quote }}
AZURE_CREDENTIAL: {{ $azure.credential | quote }}
AZURE_LOCATION: {{ $azure.location | quote }}
AZURE_RESOURCE_GROUP: {{ $azure.resourceGroup | quote }}
AZURE_SUBNET_ID: {{ $azure.subnetID | quote }}
AZURE_SUBSCRIPTION_ID: {{ $azure.subscriptionID | quote }}
AZURE_TENANT_ID: {{ $azure.tenantID | quote }}
FEATURE_GATES: {{ join "," $gates | quote }}
LOG_LEVEL: {{ .Values.logLevel | quote }}
RESERVE_NODES: {{ .Values.reserveNodes | quote }}
{{- if eq $azure.credential "workload-identity" }}
AZURE_FEDERATED_TOKEN_FILE: /var/run/secrets/azure/token
{{- else if eq $azure.credential "client-secret" }}
AZURE_CLIENT_SECRET_FILE: /var/run/secrets/azure/client-secret
{{- end }}
{{- end }}
