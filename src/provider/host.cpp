#include "provider/host.h"

#include "octile/error.h"

namespace octile {

/// A process has one environment, so this is another reference to the host's.
std::shared_ptr<const Ort::Env> open_runtime() {
  OrtEnv* environment = nullptr;
  Ort::ThrowOnError(Ort::GetApi().CreateEnv(ORT_LOGGING_LEVEL_WARNING, "octile", &environment));
  return std::make_shared<const Ort::Env>(environment);
}

namespace provider {

OrtStatus* status_of(const std::function<void()>& work) noexcept {
  const OrtApi& api = Ort::GetApi();
  try {
    work();
    return nullptr;
  } catch (const Error& error) {
    return api.CreateStatus(error.kind() == Error::Kind::BadInput ? ORT_INVALID_ARGUMENT : ORT_FAIL, error.what());
  } catch (const Ort::Exception& error) {
    return api.CreateStatus(error.GetOrtErrorCode(), error.what());
  } catch (const std::bad_alloc&) {
    return api.CreateStatus(ORT_FAIL, "Octile is out of memory. Use a smaller batch.");
  } catch (const std::exception& error) {
    return api.CreateStatus(ORT_FAIL, error.what());
  } catch (...) {
    return api.CreateStatus(ORT_FAIL, "Octile failed unexpectedly. Please report it.");
  }
}

void log(const OrtLogger* logger, OrtLoggingLevel level, const std::string& message) {
  const Ort::Status ignored(Ort::GetApi().Logger_LogMessage(logger, level, message.c_str(), "octile", 0, "provider"));
}

}  // namespace provider
}  // namespace octile
