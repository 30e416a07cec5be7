#pragma once

#include <string_view>

namespace octile {

/// The files beside this header, as the build embeds them.
struct ReportPage {
  std::string_view html;
  std::string_view css;
  std::string_view js;
};

extern const ReportPage kReportPage;

}  // namespace octile
